"""Each clip gets its own words, wherever the corpus keeps them, and words that are not used are named."""

import json

import numpy as np
import pytest

from tests.manifests.corpora import (
    cuts_of,
    lhotse_cut,
    noise,
    prepared,
    recording,
    refusal,
    run_prepare,
    supervision,
    write,
    write_audio,
    write_corpus,
    write_lines,
)
from zipssl.data.corpus import Corpus

TEXTS = {"s01_a": "one cat", "s01_b": "two dogs", "s02_c": "three hens"}
AUDIO = {f"wav/{clip}.wav": 1 for clip in TEXTS}


def lines(pattern):
    return [pattern.format(clip=clip, text=text) for clip, text in TEXTS.items()]


def each(name, content):
    return dict(zip(lines(name), lines(content), strict=True))


KEYED = {clip: {"wav": f"{{data_root}}/wav/{clip}.wav", "length": 1.0, "words": text} for clip, text in TEXTS.items()}
LETTERS = [" ".join(text.replace(" ", "|")) + " |" for text in TEXTS.values()]
LAYOUTS = {
    "a list in another folder": {"transcript/corpus_transcript_v0.8.txt": lines("{clip} {text}")},
    "a list with an unusual name": {"line_index.tsv": lines("{clip}\t{text}")},
    "a list with speakers": {"utt_spk_text.tsv": lines("{clip}\tanna\t{text}")},
    "a list of paths and speakers": {"filelist.txt": lines("wav/{clip}.wav|7|{text}")},
    "FLEURS": {"list.tsv": lines("17\t{clip}.wav\t{text}!\t{text}\t16000\tFEMALE")},
    "a speaker before the id": {"wav/line_index.csv": lines("EN01, {clip}, {text}")},
    "NULs after the words": {"list.tsv": lines("{clip}.wav\t{text}\0")},
    "a list with colons": {"transcript_utf8.txt": lines("{clip}:{text}")},
    "Sphinx": {"etc/corpus.transcription": lines("{text} ({clip})"), "etc/corpus.fileids": lines("wav/{clip}")},
    "Festival": {"etc/txt.done.data": lines('( {clip} "{text}" )')},
    "VoxForge": {"etc/PROMPTS": lines("anna-2008/mfc/{clip} {text}")},
    "Multilingual LibriSpeech": {
        "transcripts.txt": lines("{clip}\t{text}"),
        "segments.txt": lines("{clip}\thttp://books.invalid/tale.mp3\t10.5\t11.5"),
    },
    "paths of texts in JSON": each("words/{clip}.txt", "{text}")
    | {"list.json": lines('{{"audio_filepath": "wav/{clip}.wav", "text_filepath": "words/{clip}.txt"}}')},
    "paths of texts in a table": each("w/{clip}.txt", "{text}")
    | {"list.csv": ["audio,transcript", *lines("wav/{clip}.wav,w/{clip}.txt")]},
    "paths of texts without a header": each("w/{clip}.txt", "{text}") | {"list.csv": lines("{clip}.wav,w/{clip}.txt")},
    "samples before the words": each("wav/{clip}.TXT", "0 16000 {text}\n") | each("wav/{clip}.PHN", "0 800 h#\n"),
    "seconds before the words": each("wav/{clip}.lab", "0.10\t0.95\t{text}\n"),
    "the id before the words": each("wav/{clip}.txt", "{clip} {text}\n"),
    "subtitles": each("wav/{clip}.txt", "1\n00:00:00,000 --> 00:00:01,000\n{text}\n"),
    "SpeechBrain's JSON": {"data.json": json.dumps(KEYED, indent=2)},
    "SpeechBrain's JSON on one line": {"data.json": json.dumps(KEYED)},
    "fairseq's letters": {"l/all.tsv": ["../wav", *lines("{clip}.wav\t16000")], "l/all.ltr": LETTERS},
    "fairseq after a spreadsheet": {
        "l/all.tsv": ["../wav", *lines("{clip}.wav\t16,000"), "Total\t48,000"],
        "l/all.wrd": lines("{text}"),
    },
    "a titled table of ids": {"etc/labels.csv": ["Our clips,,", "text,age,id", *lines("{text},30,{clip}")]},
    "fairseq without counts": {"l/all.tsv": ["../wav", *lines("{clip}.wav")], "l/all.wrd": lines("{text}")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_transcripts_are_found(layout, tmp_path):
    result = run_prepare(tmp_path / "out", write_corpus(tmp_path / "corpus", AUDIO | LAYOUTS[layout])).result
    assert {name: cut.text for name, cut in cuts_of(tmp_path / "out").items()} == TEXTS
    assert result["ledger"]["transcripts"]["found"] == 3


def texts_of(root, files, *words):
    outcome = run_prepare(root / "out", write_corpus(root / "corpus", files), *words)
    return {name: cut.text for name, cut in cuts_of(root / "out").items()}, outcome.messages


@pytest.mark.parametrize(
    ("files", "anna", "bob", "warning"),
    [
        ({"transcripts.txt": "anna/1.wav hello there"}, "hello there", None, ""),
        ({"texts/anna.txt": "1 hello there"}, "hello there", None, ""),
        ({"txt/bob/1.txt": "hello there"}, None, "hello there", ""),
        ({"transcripts.txt": "1.wav hello there"}, None, None, "audio in several folders has its name"),
        ({"transcripts.txt": "carl/1.wav hello there"}, None, None, "transcripts.txt, line 1"),
        ({"anna/transcripts.txt": "2 hello there"}, None, None, "it matches no audio"),
        ({"carl/transcripts.txt": "2 hello there"}, None, None, "it matches no audio"),
        ({"txt/carl/2.txt": "hello there"}, None, None, "it matches no audio"),
    ],
)
def test_a_clip_never_gets_the_line_of_a_namesake(files, anna, bob, warning, tmp_path):
    texts, messages = texts_of(tmp_path, {"anna/1.wav": 1, "bob/1.wav": 1, "bob/2.wav": 1} | files)
    assert texts == {"anna-1": anna, "bob-1": bob, "2": None}
    assert warning in messages and ("warning" in messages) == bool(warning)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"transcripts.txt": [*lines("{clip} {text}"), "lost some words"]}, "transcripts.txt, line 4"),
        (each("wav/{clip}.txt", "{text}") | {"wav/lost.txt": "some words"}, "lost.txt"),
        ({"wav.scp": lines("{clip} wav/{clip}.wav"), "text": "lost some words"}, "text, line 1, lost"),
        ({"list.csv": ["path,text", *lines("{clip}.wav,{clip}.txt")]}, "its text file does not exist"),
        ({"a.csv": "path,text\ns01_a.wav,yes", "b.csv": "path,text\ns01_a.wav,no"}, "b.csv, line 2"),
        ({"list.csv": ["path,label", *lines("{clip}.wav,sad")], "wav/s01_a.txt": "some words"}, "s01_a.txt"),
        ({"wav/tape.1.wav": 1, "wav/tape.1.txt": "yes", "wav/tape.2.txt": "some words"}, "tape.2.txt"),
        ({"stm/talks.stm": lines("{clip} 1 anna 0.0 1.0 <o> {text}")}, "talks.stm"),
        (each("wav/{clip}.TextGrid", 'File type = "ooTextFile"'), "s01_a.TextGrid"),
        ({"labels.json": json.dumps(TEXTS)}, "labels.json"),
        ({"metadata.parquet": "PAR1\0\0"}, "metadata.parquet"),
        ({"all.ltr": LETTERS}, "all.ltr"),
    ],
)
def test_words_that_are_not_used_are_named_in_a_warning(files, named, tmp_path):
    _, messages = texts_of(tmp_path, AUDIO | files)
    assert any(line.startswith("warning") and named in line for line in messages.splitlines()), messages
    assert named in (tmp_path / "out" / "left-out.txt").read_text()


def test_spoken_numbers_and_markup_stay_as_written(tmp_path):
    said = {"a": "1 2 buckle my shoe", "b": "19 84 was the year", "c": "<s> İzmir [noise] -5 </s>", "yes": "yes please"}
    files = {f"{clip}.wav": 1 for clip in said} | {f"{clip}.txt": text for clip, text in said.items()}
    assert texts_of(tmp_path, files)[0] == said


@pytest.mark.parametrize("suffix", [".wav", ""])
def test_a_quote_left_open_in_a_csv_swallows_no_row(suffix, tmp_path):
    said = {"s01_a": '"one cat', "s01_b": "two dogs", "s02_c": 'three hens"'}
    table = ["path,text", *(f"{clip}{suffix},{text}" for clip, text in said.items())]
    assert texts_of(tmp_path, AUDIO | {"list.csv": table})[0] == said


def test_columns_of_a_table_without_a_header_can_be_numbered(tmp_path):
    files = AUDIO | {"list.tsv": lines("17\t{clip}.wav\tAs typed: {text}.\t{text}\t16000\tFEMALE")}
    assert "--columns text=4" in refusal(tmp_path / "out", write_corpus(tmp_path / "corpus", files))
    assert texts_of(tmp_path, {}, "--columns", "text=4")[0] == TEXTS
    times = write(tmp_path / "corpus" / "list.tsv", "\n".join(lines("{clip}.wav\t0.2\t0.8\t{text}")))
    assert "no header" in refusal(tmp_path / "out", times)


def test_sentences_beside_a_column_of_classes_are_named(tmp_path):
    _, messages = texts_of(tmp_path, AUDIO | {"list.csv": ["path,label,said", *lines("{clip}.wav,0,{text}")]})
    assert "--columns text=NAME" in messages and "has said" in messages


@pytest.mark.parametrize(
    "table",
    [
        ["ID,duration,wav,start,stop,wrd", "a,0.5,tape.wav,0,4000,one", "b,0.5,tape.wav,10000,14000,two"],
        ["ID;duration;wav;start;stop;wrd", "a;0,5;tape.wav;0;4.000;one", "b;0,5;tape.wav;10.000;14.000;two"],
        ["ID,wav,start,stop,wrd", "a,tape.wav,0,4000,one", "b,tape.wav,10000,14000,two"],
        ["id,path,start_sample,end_sample,text", "a,tape.wav,0,4000,one", "b,tape.wav,10000,14000,two"],
        [
            {"id": "a", "wav": {"file": "tape.wav", "start": 0, "stop": 4000}, "words": "one"},
            {"id": "b", "wav": {"file": "tape.wav", "start": 10000, "stop": 14000}, "words": "two"},
        ],
    ],
)
def test_times_in_samples_count_at_the_rate_of_the_file(table, tmp_path):
    write_audio(tmp_path / "tape.wav", 2, 8000)
    cuts = prepared(tmp_path / "out", write_corpus(tmp_path, {"list": table}) / "list")
    assert {name: cut[1:4] for name, cut in cuts.items()} == {"a": (0, 0.5, "one"), "b": (1.25, 0.5, "two")}


def test_the_named_encoding_holds_for_lines_that_are_also_valid_utf8(tmp_path):
    said = {"s01_a": "红色", "s01_b": "学习", "s02_c": "小时"}  # In GBK, the last two are valid UTF-8.
    root, out = write_corpus(tmp_path / "corpus", AUDIO), tmp_path / "out"
    table = "".join(f"{clip}.wav\t{text}\n" for clip, text in said.items())
    for encoding in ("gbk", "utf-8-sig", "utf-16"):
        outcome = run_prepare(out, write(root / "list.tsv", table, encoding), "--encoding", "gbk")
        assert {name: cut.text for name, cut in cuts_of(out).items()} == said and "UTF-8" not in outcome.messages
    assert prepared(tmp_path / "again", out, "--encoding", "gbk") == cuts_of(out)
    outcome = run_prepare(out, write(root / "list.tsv", "s01_a.wav\tGrüße\n"), "--encoding", "cp1252")
    assert "also valid as UTF-8" in outcome.messages


@pytest.fixture
def call(tmp_path):
    """The two sides of a telephone call, and its recording in lhotse's form, with a file for each."""
    sides = [noise(2, seed=seed)[:, 0] for seed in range(2)]
    files = [write_audio(tmp_path / f"side{n}.wav", samples=side) for n, side in enumerate(sides)]
    sources = [{"type": "file", "channels": [n], "source": str(file)} for n, file in enumerate(files)]
    return sides, recording("call", 2.0) | {"sources": sources}


def assert_heard(source, expected):
    run_prepare(source.parent / "out", source, "--dev-fraction", 0)
    corpus = Corpus.of_split(source.parent / "out", "train")
    assert sorted(map(corpus.text, range(len(corpus)))) == sorted(expected)
    for row in range(len(corpus)):
        np.testing.assert_allclose(corpus.load_audio(row), expected[corpus.text(row)], atol=1e-4)


def test_each_file_of_a_call_keeps_its_own_words_and_shared_words_get_both(call, tmp_path):
    sides, both = call
    cut = lhotse_cut("call", "call", 2.0, recording=both, channel=[0, 1], type="MultiCut")
    said = [supervision("a", 0, 1, "hello"), supervision("b", 1, 1, "goodbye", channel=1)]
    source = write_lines(tmp_path / "cuts.jsonl", [cut | {"supervisions": said}])
    assert_heard(source, {"hello": sides[0], "goodbye": sides[1]})
    shared = supervision("ab", 0, 2, "hello goodbye", "call", channel=[0, 1])
    write_lines(tmp_path / "supervisions.jsonl", [shared])
    for each_source in (write_lines(source, [cut | {"supervisions": [shared]}]), tmp_path / "recordings.jsonl"):
        write_lines(tmp_path / "recordings.jsonl", [both])
        assert_heard(each_source, {"hello goodbye": np.mean(sides, axis=0)})


def test_a_table_selects_a_side_but_cannot_give_one_text_to_two_files(call, tmp_path):
    sides, _ = call
    write_audio(tmp_path / "call.wav", samples=np.stack(sides, axis=1))
    table = write(tmp_path / "list.csv", "path,channel,text\ncall.wav,A,hello\ncall.wav,B,goodbye\n")
    assert_heard(table, {"hello": sides[0], "goodbye": sides[1]})
    kaldi = {"wav.scp": "a call.wav\nb call.wav", "reco2file_and_channel": "a call A\nb call B", "text": "u hi\nv bye"}
    write_corpus(tmp_path, kaldi | {"segments": "u a 0 2\nv b 0 2"})
    assert_heard(tmp_path / "wav.scp", {"hi": sides[0], "bye": sides[1]})
    write(table, "left,right,text\nside0.wav,side1.wav,hello goodbye\n")
    assert "two audio files (left and right)" in refusal(tmp_path / "other", table)
