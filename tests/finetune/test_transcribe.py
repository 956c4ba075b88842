import json
import os
import re
import tracemalloc

import numpy as np
import pytest
import soundfile

from finetune import decode
from finetune.transcribe import COMMAND
from tests.finetune import tones
from zipssl.asr import scoring
from zipssl.asr.search.fusion import read_fusion
from zipssl.asr.search.hypothesis import Hypothesis
from zipssl.asr.segmentation import pieces
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import build_tokenizer
from zipssl.asr.transcript import Word, join_texts, timed_words, to_srt


def record(path, text, rate=16000, channels=1):
    samples, spans = tones.speak(text, rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(samples[:, None], channels), rate)
    return spans


def test_six_minutes_are_as_accurate_as_clips_in_the_memory_of_two(checkpoint, cuts, texts, tmp_path, result_of):
    flags, peaks = ["--checkpoint", checkpoint, "--head", "ctc"], []
    clips = result_of(COMMAND, *flags, *sorted(cuts.parent.glob("*.wav")))["files"]
    for repeats in (6, 19):
        text = " ".join(texts * repeats)
        spans = record(tmp_path / "long.wav", text)
        tracemalloc.start()
        (file,) = result_of(COMMAND, *flags, tmp_path / "long.wav")["files"]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert file["duration"] > 360 and peaks[1] < 1.2 * peaks[0]
    clips_wer = scoring.score(texts, [clip["text"] for clip in clips])["wer"]
    assert scoring.score([text], [file["text"]])["wer"] <= clips_wer + 2
    assert file["words"][-1]["start"] == pytest.approx(spans[-1][0], abs=0.15)


@pytest.mark.parametrize(
    ("typical_s", "least_s", "most_s"), [(1.5, 0.4, 0.5), (8.0, 4, 8), (None, 15, 30), (99, 15, 30)]
)
def test_long_audio_is_cut_to_suit_the_model_and_no_word_is_cut(typical_s, least_s, most_s):
    samples, spans = tones.speak("cab " * 70)
    *found, (last, _) = pieces(np.array_split(samples, 7), typical_s)
    edges = np.array([(start, start + len(piece)) for (start, _), piece in found]) / 16000
    assert last == (len(samples), True) and least_s < np.diff(edges).max() <= most_s
    assert all(((edges[:, 0] < start) & (end - 0.02 < edges[:, 1])).sum() == 1 for start, end in spans)
    assert [len(piece) for _, piece in pieces([samples[: 30 * 16000]], typical_s)] == [30 * 16000]


def test_words_that_run_together_are_parted_only_for_a_model_of_whole_words():
    time_s = np.arange(40 * 16000) / 16000
    samples = (np.sin(2000 * time_s) * (0.01 + 0.2 * np.sin(2 * np.pi * time_s) ** 2)).astype(np.float32)
    words, letters = build_tokenizer(["yes no"] * 50), build_tokenizer(["yes no"])
    counts = [len(list(pieces([samples], 1.5, tokenizer.has_word_tokens))) - 1 for tokenizer in (words, letters)]
    assert counts[0] == 80 and counts[1] < 40


@pytest.mark.parametrize("head", ["ctc", "transducer"])
@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 16000, 1), ("a.flac", 44100, 2)])
def test_word_times_fall_on_the_words_at_any_rate(checkpoint, tmp_path, result_of, head, name, rate, channels):
    spans = record(tmp_path / name, "cab ƒa bcƒ", rate, channels)
    (file,) = result_of(COMMAND, "--checkpoint", checkpoint, "--head", head, tmp_path / name)["files"]
    assert [word["word"] for word in file["words"]] == file["text"].split() == ["cab", "ƒa", "bcƒ"]
    np.testing.assert_allclose([(word["start"], word["end"]) for word in file["words"]], spans, atol=0.2)


def test_each_format_is_written_and_a_bad_file_is_skipped(checkpoint, tmp_path, result_of, capsys):
    files = [tmp_path / "x/1.wav", tmp_path / "y/1.wav", tmp_path / "x/empty.wav", tmp_path / "x/broken.wav"]
    record(files[0], "ab c")
    record(files[1], "ba")
    soundfile.write(files[2], np.zeros(0), 16000)
    files[3].write_text("not audio")
    for form in ("text", "json", "srt"):
        result = result_of(COMMAND, "--checkpoint", checkpoint, "--format", form, "--out", tmp_path / "out", *files)
        assert len(result["skipped"]) == 1 and "broken.wav" in result["skipped"][0]
    assert [(tmp_path / f"out/{name}.txt").read_text() for name in ("x/1", "y/1", "x/empty")] == [
        "ab c\n",
        "ba\n",
        "\n",
    ]
    assert [word["word"] for word in json.loads((tmp_path / "out/x/1.json").read_text())["words"]] == ["ab", "c"]
    assert re.fullmatch(r"1\n00:00:00,\d{3} --> 00:00:00,\d{3}\nab c\n\n", (tmp_path / "out/x/1.srt").read_text())
    assert capsys.readouterr().err.count("no words were recognised in") == 3  # empty.wav, in each format
    COMMAND.main(["--checkpoint", checkpoint, files[0]])
    assert capsys.readouterr().out == "ab c\n"


def test_mistakes_get_one_message_and_no_true_transcript_is_overwritten(checkpoint, tmp_path, refusal_of):
    record(tmp_path / "a.wav", "c")
    (tmp_path / "a.txt").write_text("the truth")
    flags = ["--checkpoint", checkpoint, tmp_path / "a.wav"]
    assert "true transcript" in refusal_of(COMMAND, *flags, "--out", tmp_path)
    assert "does not exist" in refusal_of(COMMAND, *flags, tmp_path / "b.wav")
    assert "no word times" in refusal_of(COMMAND, *flags, "--head", "attention", "--format", "srt")
    assert "a.txt" in refusal_of(COMMAND, "--checkpoint", checkpoint, tmp_path / "a.txt")
    assert (tmp_path / "a.txt").read_text() == "the truth"


def test_characters_spelled_in_bytes_become_timed_words():
    tokenizer = build_tokenizer(["ok"], byte_fallback=True)
    tokens = tuple(tokenizer.encode("ok 你好"))
    words = list(timed_words(Hypothesis(tokens, tuple(range(len(tokens)))), tokenizer, 0.1, 10.0, 10.95))
    assert words == [Word("ok", 10.1, 10.3), Word("你", 10.6, 10.7), Word("好", 10.9, 10.95)]
    assert join_texts(["ok", "", "你", "好"]) == "ok 你好"


def test_subtitles_break_at_pauses_and_keep_to_two_short_lines():
    words = [Word("syllables", 3599 + 0.3 * index, 3599.2 + 0.3 * index) for index in range(20)]
    cues = [cue.splitlines() for cue in to_srt([*words, Word("end", 3700, 3700.1)], 3700.2).split("\n\n")]
    assert cues[0][:2] == ["1", "00:59:59,000 --> 01:00:01,400"]
    assert cues[-1] == ["4", "01:01:40,000 --> 01:01:40,200", "end"]
    assert all(len(cue) <= 4 and max(map(len, cue)) <= 42 for cue in cues)
    assert sum(line.count("syllables") for cue in cues for line in cue) == 20


def test_folders_and_cuts_are_transcribed_in_order_and_written_below_out(checkpoint, tmp_path, result_of, refusal_of):
    for name, text in {"talks/b.wav": "ba", "talks/a/1.FLAC": "c", "talks/._b.wav": "ab"}.items():
        record(tmp_path / name, text)
    (tmp_path / "talks/a/loop").symlink_to(tmp_path / "talks")
    cuts = tones.write_cuts(
        tmp_path / "cuts.jsonl", {n: (tones.speak(t)[0], None) for n, t in [("x", "ab c"), ("y", "c")]}
    )
    cuts.write_text(cuts.read_text().replace('"id": "y"', '"id": "../y.1"'))
    result = result_of(COMMAND, "--checkpoint", checkpoint, tmp_path / "talks", cuts, "--out", tmp_path / "out")
    written = [(os.path.relpath(file["output"], tmp_path / "out"), file["text"]) for file in result["files"]]
    assert written == [("b.txt", "ba"), ("a/1.txt", "c"), ("x.txt", "ab c"), ("%2E.%2Fy.1.txt", "c")]
    assert COMMAND.describe(result_of(COMMAND, "--checkpoint", checkpoint, cuts)) == "x\tab c\n../y.1\tc"
    assert "no audio file under" in refusal_of(COMMAND, "--checkpoint", checkpoint, tmp_path / "out")


def test_a_words_confidence_is_the_product_of_its_own_tokens():
    tokenizer, probs = build_tokenizer(["ab"]), (0.9, 0.5, 1.0, 0.1, 0.2)
    hypothesis = Hypothesis(tuple(tokenizer.encode("ab a")), tuple(range(5)), 0.0, tuple(np.log(probs)))
    assert [word.confidence for word in timed_words(hypothesis, tokenizer, 0.1, 0, 1)] == [0.45, 0.02]


@pytest.mark.parametrize(
    ("unigrams", "lm_probs"),
    [
        ({"ab": 0.1, "a": 0.01, "abba": 0.2, "baba": 0.2}, (0.1, 0.01)),
        ({"a": 0.4, "b": 0.1, "▁": 0.5}, (0.4 * 0.1 * 0.5, 0.4)),  # a mark counts for the word before it
    ],
)
def test_with_a_language_model_it_takes_in_that_and_is_per_character(tmp_path, unigrams, lm_probs):
    entries = [f"{np.log10(prob)} {unit}" for unit, prob in unigrams.items()]
    lines = ["\\data\\", f"ngram 1={len(entries)}", "\\1-grams:", *entries, "\\end\\"]
    (tmp_path / "lm.arpa").write_text("\n".join(lines), "utf-8")
    tokenizer, probs = build_tokenizer(["ab"]), (0.9, 0.5, 1.0, 0.1, 0.2)
    hypothesis = Hypothesis(tuple(tokenizer.encode("ab a")), tuple(range(5)), 0.0, tuple(np.log(probs)))
    lm = read_fusion(tmp_path / "lm.arpa", tokenizer, Normalisation(), scale=0.3, bonus=7)
    found = [word.confidence for word in timed_words(hypothesis, tokenizer, 0.1, 0, 1, lm)]
    assert found == pytest.approx([(0.45 * lm_probs[0]) ** (1 / 3), (0.02 * lm_probs[1]) ** (1 / 2)], rel=1e-3)


@pytest.mark.parametrize("head", ["ctc", "transducer"])
@pytest.mark.parametrize("method", ["greedy_search", "beam_search"])
def test_the_least_confident_word_is_the_one_that_sounds_like_two(checkpoint, tmp_path, result_of, head, method):
    clips = {text: (tones.speak(text)[0], text) for text in ("ab c", "cab ba")}
    clips["blend"] = ((tones.speak("ba")[0] + tones.speak("ƒa")[0]) / 2, "c")
    flags = ["--cuts", tones.write_cuts(tmp_path / "cuts.jsonl", clips), "--out", tmp_path, "--head", head]
    scores = result_of(decode.COMMAND, "--checkpoint", checkpoint, "--decoding-method", method, *flags)
    assert scores["errors_by_confidence"] == {"least_confident_fifth": 100, "rest": 0}
