import gzip
import math

import pytest

from zipssl.asr.search.arpa import read_arpa
from zipssl.asr.search.fusion import LmState, read_fusion
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import Tokenizer
from zipssl.errors import UserError

ARPA = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-2.0\t<unk>
-99\t<s>\t-0.5
-0.7\t</s>
-0.4\tAB\t-0.3
-0.6\tBA\t-0.2

\\2-grams:
-0.2\t<s> AB\t-0.15
-0.3\tAB BA\t-0.25
-0.1\tBA </s>

\\3-grams:
-0.05\t<s> AB BA

\\end\\
"""
LETTERS = Tokenizer(["<blk>", "<unk>", "▁", "a", "b"])


def written(tmp_path, content):
    (tmp_path / "lm.arpa").write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / "lm.arpa"


def fused_log10(path, tokenizer, text):
    fusion = read_fusion(path, tokenizer, Normalisation(), scale=1.0, bonus=0.0)
    state, total = LmState(), 0.0
    for token in tokenizer.encode(text):
        state, score = fusion.advance(state, token)
        total += score
    return (total + fusion.finish(state)) / math.log(10)


@pytest.mark.parametrize(
    ("history", "word", "log10"),
    [
        (("<s>", "AB"), "BA", -0.05),
        (("<s>", "AB"), "AB", -0.15 - 0.3 - 0.4),
        (("AB", "BA"), "</s>", -0.25 - 0.1),
        (("BA", "BA"), "AB", -0.2 - 0.4),
        (("<s>",), "unheard", -0.5 - 2.0),
    ],
)
def test_back_off(tmp_path, history, word, log10):
    model = read_arpa(written(tmp_path, ARPA)).respelled()
    assert model.log_prob(history, word)[0] == pytest.approx(log10 * math.log(10))


@pytest.mark.parametrize(
    "content",
    [
        ARPA,
        gzip.compress(ARPA.encode()),
        ARPA.replace("\n", "\r\n").encode("utf-16"),
        ARPA.replace("\t", "  ").replace("ngram 1=5", "ngram  1 =  5").encode("utf-8-sig"),
        "Written by a tool\n\n" + ARPA.replace("-0.05", "-5E-2"),
        ARPA.replace("\n", "\u00a0\n"),
    ],
    ids=["plain", "gzip", "windows", "spaces", "preamble", "no-break-spaces"],
)
def test_a_word_model_in_another_case_scores_our_tokens_however_it_was_saved(tmp_path, content):
    assert fused_log10(written(tmp_path, content), LETTERS, "ab ba") == pytest.approx(-0.2 - 0.05 - 0.25 - 0.1)


@pytest.mark.parametrize("word", ["oui\u00a0!", "10\u202f000", "\u3000"])
def test_a_word_may_hold_or_be_a_space_that_is_not_ascii(tmp_path, word):
    table = read_arpa(written(tmp_path, ARPA.replace("BA", word)))
    assert table.words[3:] == ["AB", word]
    model = table.respelled()
    assert model.log_prob(("<s>", "AB"), word)[0] == pytest.approx(-0.05 * math.log(10))
    assert model.log_prob(("AB", word), "AB")[0] == pytest.approx((-0.25 - 0.2 - 0.4) * math.log(10))


@pytest.mark.parametrize(
    ("first", "second", "symbols", "text"),
    [("A", "B", ["▁", "a", "b"], "ab"), ("▁x", "yz", ["▁x", "yz"], "xyz"), ("你", "好", ["▁", "你", "好"], "你好")],
)
def test_a_model_of_the_tokens_themselves_is_recognised(tmp_path, first, second, symbols, text):
    path = written(tmp_path, ARPA.replace("AB", first).replace("BA", second))
    assert fused_log10(path, Tokenizer(["<blk>", "<unk>", *symbols]), text) == pytest.approx(-0.6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("one two\n", r"has no \\data"),
        (ARPA[: ARPA.index("-0.1\tBA")], "declares 3 2-grams and lists 2"),
        (ARPA.replace("-0.4", "-0,4"), r"lm.arpa:10 reads"),
        (ARPA.replace("-0.4", "0.4"), r"lm.arpa:10 reads"),
        (ARPA.replace("-0.4", "nan"), r"lm.arpa:10 reads"),
        (ARPA.replace("AB", "ДА").replace("BA", "НЕТ"), "can spell none"),
        (ARPA.replace("AB", "▁ab"), "other tokens"),
        (ARPA.replace("BA", "你好"), "Chinese or Japanese words"),
        (b"mmap lm version 5\n\0\xff\xfe\x80", "KenLM's binary"),
        (ARPA.replace("BA", "BÉ").encode("cp1252"), "line 11: the text is not UTF-8"),
    ],
    ids=["other", "cut", "comma", "positive", "nan", "language", "subwords", "chinese-words", "binary", "legacy"],
)
def test_a_bad_model_is_refused_with_its_fault(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        fused_log10(written(tmp_path, content), LETTERS, "ab")
