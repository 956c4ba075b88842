import io
import random

import pytest
import sentencepiece
from hypothesis import given, settings, strategies

from zipssl.asr.text import Normalisation, mixed_units
from zipssl.asr.tokens import build_tokenizer, read_tokenizer, tokenizer_from_dict
from zipssl.asr.transcript import Word, to_srt
from zipssl.errors import UserError

SCRIPTS = [
    "the quick brown fox",
    "привет мир",
    "नमस्ते दुनिया",
    "สวัสดี ทำงาน",
    "你好世界 hello",
    "안녕 세상",
    "مرحبا بالعالم",
]
TABLE = "<blk> 0\n<sos/eos> 1\n<unk> 2\n▁ 3\nA 4\nB 5\n▁AB 6\n1 7\n#0 8\n"


@pytest.mark.parametrize(
    ("raw", "clean"),
    [
        ("  Hello,\tWORLD!\n", "hello world"),
        ("Don\u2019t re-enter -- it's 3.5%", "don't re-enter it's 3.5%"),
        ("Cafe\u0301 ＡＢＣ İzmir", "café abc izmir"),
        ("你好，世界。OK?", "你好世界ok"),
        ("नमस्ते। ทำ", "नमस्ते ทำ"),
        ("\ufeffzero\u200bwidth ▁mark", "zerowidth mark"),
        ("...", ""),
        ("<s> one [door slams] TWO <COMMA> {NOISE}three++UM++ !SIL </s>", "one two three"),
        ('<font color="red">wo<i>r</i>d</font>{\\an8} a<br/>b<br />c', "word a b c"),
        ("it&apos;s &lt;unk&gt; R&amp;D, a&copy=1", "it's r&d a&copy=1"),
        ("你好[噪音]世界＜SPK/＞", "你好世界"),
        ("a < b > c, 1<2>0 <<quoted>> (aside) [open", "a < b > c 1<2>0 <<quoted>> aside open"),
        ("-5 (\u22123.5) \u20132 -.5 .25 -$4 零下-5度", "-5 -3.5 -2 -.5 .25 -$4 零下-5度"),
        ("- 5 well--5 3-5 6\u20137 end.9", "5 well 5 3-5 6 7 end 9"),
        ("o\u2018clock don`t \u2018quoted\u2019", "o'clock don't quoted"),
    ],
)
def test_normalisation(raw, clean):
    assert Normalisation()(raw) == clean


def test_normalisation_can_keep_case_and_punctuation():
    assert Normalisation("keep", keep_punctuation=True)(" Hello,  World! ") == "Hello, World!"


@pytest.mark.parametrize(
    ("rule", "raw", "clean"),
    [
        (Normalisation(language="tr"), "ISPARTA İLİ I\u0307z", "ısparta ili iz"),
        (Normalisation("upper", language="AZ-Latn"), "ilıq", "İLIQ"),
        (Normalisation("upper", language="el"), "καλημέρα προϊόν é", "ΚΑΛΗΜΕΡΑ ΠΡΟΪΟΝ É"),
        (Normalisation(language="en"), "IT IS", "it is"),
        (Normalisation(keep_punctuation=True), "YES <COMMA> SIR <PERIOD> <SIL>", "yes, sir."),
        (Normalisation(keep_markup=True), "[He] left", "he left"),
        (Normalisation(version=1), "<s> [noise] -5 o\u2018clock &amp;", "<s> noise 5 o clock &amp"),
    ],
)
def test_other_rules(rule, raw, clean):
    assert rule(raw) == clean


def test_mixed_units_split_only_unspaced_scripts():
    assert mixed_units("我用iphone 打 call ねこ 안녕") == ["我", "用", "iphone", "打", "call", "ね", "こ", "안녕"]


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_any_script_survives_tokens_and_storage(kind):
    built = build_tokenizer(SCRIPTS * 5, kind)
    tokenizer = tokenizer_from_dict(built.to_dict())
    assert tokenizer.is_subword == (kind == "bpe") and tokenizer.symbols[0] == "<blk>"
    for text in SCRIPTS:
        tokens = tokenizer.encode(text)
        assert tokens == built.encode(text) and 0 not in tokens and tokenizer.decode(tokens) == text
    assert tokenizer.unknown_id in tokenizer.encode("Ω")
    assert build_tokenizer(SCRIPTS[::-1] * 5, kind).symbols == built.symbols


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_byte_fallback_spells_anything(kind):
    tokenizer = build_tokenizer(SCRIPTS[:1] * 5, kind, byte_fallback=True)

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(strategies.text().map(Normalisation("keep", keep_punctuation=True)))
    def survives(text):
        assert tokenizer.decode(tokenizer.encode(text)) == text

    survives()


def test_subwords_are_chosen_only_for_much_text_in_an_alphabet():
    generator = random.Random(0)
    words = ["".join(generator.choices("abcdefgh", k=6)) for _ in range(300)]
    lines = [" ".join(generator.choices(words, k=9)) for _ in range(100)]
    assert not build_tokenizer(lines).is_subword
    assert build_tokenizer(lines * 100).is_subword
    assert build_tokenizer(lines, vocab_size=20).vocab_size == 20
    han = "".join(map(chr, range(0x4E00, 0x5000)))
    assert not build_tokenizer(["".join(generator.choices(han, k=600)) for _ in range(1100)]).is_subword
    with pytest.raises(UserError, match="--vocab-size 11 or more"):
        build_tokenizer(lines, vocab_size=5)


@pytest.mark.parametrize("options", [{}, {"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1}])
def test_a_users_sentencepiece_model_keeps_its_pieces_and_frees_id_0(tmp_path, options):
    model, text = io.BytesIO(), "THE QUICK BROWN FOX"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 9), model_writer=model, vocab_size=19, eos_id=-1, minloglevel=2, **options
    )
    (tmp_path / "bpe.model").write_bytes(model.getvalue())
    tokenizer, own = read_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert tokenizer.encode(text) == [token + (not options) for token in own.encode(text)]
    assert (tokenizer.symbols[0], tokenizer.case, tokenizer.decode(tokenizer.encode(text))) == ("<blk>", "upper", text)


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(" ", "\t").encode("utf-16"),
        "\n\n".join(reversed(TABLE.splitlines())).encode(),
        TABLE.replace("▁ 3", "  3").replace("<blk>", "<eps>").encode(),
    ],
    ids=["plain", "windows", "spreadsheet", "shuffled", "bare-space"],
)
def test_a_token_table_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "tokens.txt").write_bytes(content)
    tokenizer = read_tokenizer(tmp_path)
    assert tokenizer.symbols == ("<blk>", "<sos/eos>", "<unk>", "▁", "A", "B", "▁AB", "1")
    assert tokenizer.encode("ABA B1?") == [6, 4, 3, 5, 7, 2]


@pytest.mark.parametrize("space", ["<space>", "▁", " "])
def test_a_list_without_ids_is_taken_in_order(tmp_path, space):
    (tmp_path / "tokens.txt").write_text(f"<blank>\n<unk>\n{space}\n7\n\na\n<sos/eos>\n", encoding="utf-8")
    assert read_tokenizer(tmp_path).symbols == ("<blk>", "<unk>", "▁", "7", "a", "<sos/eos>")


def test_a_letter_table_with_a_bar_between_words(tmp_path):
    (tmp_path / "tokens.txt").write_text("a 0\n| 1\n<pad> 2\n")
    assert read_tokenizer(tmp_path).symbols == ("<blk>", "a", "▁", "<unk>")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokens.txt", "a 1\nb\n", "tokens.txt:2 reads 'b'"),
        ("tokens.txt", "a\nb\nc d\n", "tokens.txt:3 reads 'c d'"),
        ("tokens.txt", "a\nb\na\n", "tokens.txt:3 repeats"),
        ("tokens.txt", "a 1\nb 1\n", "tokens.txt:2 repeats"),
        ("tokens.txt", "a b 1\n", "tokens.txt:1 reads"),
        ("tokens.txt", "", "lists no tokens"),
        ("bpe.model", "text", "not a SentencePiece model"),
        ("bpe.model", "", "not a SentencePiece model"),
        ("other", "", "There is no .*tokens.txt"),
    ],
)
def test_bad_tokens_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_tokenizer(tmp_path)


def test_subtitles_break_a_long_phrase_only_between_whole_letters():
    for syllables in (["เก้า", "น้ำ", "ที่", "โต๊ะ"], ["ស្ត្រី", "ខ្មែ"], ["क्षि", "हैं"]):
        chosen = random.Random(0).choices(syllables, k=150)
        lines = to_srt([Word("".join(chosen), 0.0, 5.0)], 6.0).splitlines()[2:]
        assert lines == ["".join(chosen[start : start + 42]) for start in range(0, 150, 42)]


def test_a_small_closed_vocabulary_gets_whole_words_and_can_still_spell():
    tokenizer = build_tokenizer(["one", "two", "two one"] * 30)
    assert len(tokenizer.encode("two one")) == 2
    assert tokenizer.decode(tokenizer.encode("now one")) == "now one"
    assert not build_tokenizer(["one", "two", "two one"] * 30 + ["three four five"]).is_subword
