"""Language models and hot words in both beam searches, through the commands."""

import gzip

import pytest

import zipssl
from finetune import decode, transcribe
from tests.finetune import tones
from zipssl.tools import lm

BEAM = ["--decoding-method", "beam_search", "--beam-size", 8]


@pytest.fixture(params=["ctc", "transducer"])
def head(request):
    return request.param


@pytest.fixture
def recognizer(checkpoint, head):
    return zipssl.load_recognizer(checkpoint, decoding_method="beam_search", beam_size=8, head=head)


@pytest.fixture
def unclear():
    return (tones.speak("c ba")[0] + tones.speak("c ƒa")[0]) / 2


def test_tuning_on_dev_finds_the_weights_that_overrule_the_ear(checkpoint, tmp_path, result_of, head, unclear):
    manifests = tones.write_manifests(tmp_path / "m", train=[("c ba", "c ba")] * 5)
    for split in ("dev", "test"):
        cuts = tones.write_cuts(tmp_path / "cuts.jsonl", {split: (unclear, "c ba")})
        (manifests / f"cuts_{split}.jsonl.gz").write_bytes(gzip.compress(cuts.read_bytes()))
    result_of(lm.COMMAND, manifests, "--out", tmp_path / "lm", "--order", 1)
    flags = ["--checkpoint", checkpoint, "--manifest-dir", manifests, "--out", tmp_path, "--head", head, *BEAM]
    flags += ["--lm", tmp_path / "lm"]
    unaided = ["--lm-scale", 0, "--lm-bonus", 0]
    assert result_of(decode.COMMAND, *flags, *unaided)["wer"] == 50
    tuned = result_of(decode.COMMAND, *flags, *unaided, "--tune-lm", 1)
    assert tuned["wer"] == tuned["sets"]["test"]["wer"] == 0 and "this very set" in decode.describe(tuned)
    assert (
        result_of(decode.COMMAND, *flags, "--lm-scale", tuned["lm_scale"], "--lm-bonus", tuned["lm_bonus"])["wer"] == 0
    )


def test_tuning_overrules_even_a_clear_word_of_ctc(checkpoint, tmp_path, result_of):
    """The small transducer is left out, since it drops a word that it has never heard."""
    pairs = [("cb", "ab"), ("ba cb", "ba ab"), ("cb ba", "ab ba")]
    manifests = tones.write_manifests(tmp_path / "m", train=pairs * 5, dev=pairs, test=[("cb cb", "ab ab")])
    result_of(lm.COMMAND, manifests, "--out", tmp_path / "lm", "--order", 1)
    flags = ["--checkpoint", checkpoint, "--manifest-dir", manifests, "--out", tmp_path, "--head", "ctc", *BEAM]
    flags += ["--lm", tmp_path / "lm", "--lm-scale", 0.1]
    assert result_of(decode.COMMAND, *flags)["wer"] > 50
    tuned = result_of(decode.COMMAND, *flags, "--tune-lm", 1)
    assert tuned["wer"] == tuned["sets"]["test"]["wer"] == 0


def test_hot_words_come_from_a_file_or_a_call_and_do_not_stay(
    checkpoint, tmp_path, result_of, capsys, head, recognizer, unclear
):
    score = 3 if head == "ctc" else 1  # With more, this small transducer says the word twice.
    unaided = recognizer.transcribe(unclear)
    assert [recognizer.transcribe(unclear, hotwords=[f"{word} :{score}"]) for word in ("BA", "ƒa")] == ["c ba", "c ƒa"]
    assert recognizer.transcribe(unclear) == recognizer.transcribe(unclear, hotwords="ab ab :0.1") == unaided
    other = "c ba" if unaided == "c ƒa" else "c ƒa"
    (tmp_path / "hot.txt").write_text(f"zebra\r\n\r\n{other}\r\n", "utf-16")
    flags = [*BEAM, "--head", head, "--hotwords-file", tmp_path / "hot.txt", "--hotwords-score", score]
    cuts = tones.write_cuts(tmp_path / "cuts.jsonl", {"one": (unclear, None)})
    assert result_of(transcribe.COMMAND, "--checkpoint", checkpoint, cuts, *flags)["files"][0]["text"] == other
    assert "cannot spell 1 hot word" in capsys.readouterr().err


def test_mistakes_with_hot_words_and_tuning_are_refused(checkpoint, cuts, tmp_path, refusal_of):
    flags, path = ["--checkpoint", checkpoint, "--cuts", cuts], tmp_path / "hot.txt"
    for content, message in {"\n": "lists no hot words", "ab :1.2.3": "not a number", "a" * 201: "at most 200"}.items():
        path.write_text(content)
        assert message in refusal_of(decode.COMMAND, *flags, *BEAM, "--hotwords-file", path)
    assert "only to a beam search" in refusal_of(decode.COMMAND, *flags, "--hotwords-file", path)
    assert "Give --lm" in refusal_of(decode.COMMAND, *flags, "--tune-lm", 1)
    with pytest.raises(zipssl.UserError, match="only to a beam search"):
        zipssl.load_recognizer(checkpoint).transcribe(tones.speak("c")[0], hotwords=["ab"])


def test_a_stream_has_a_whole_clips_confidences_under_a_language_model(tmp_path, causal_checkpoint, result_of):
    (tmp_path / "text.txt").write_text("ab ba\nab c\nab ab", "utf-8")
    result_of(lm.COMMAND, tmp_path / "text.txt", "--out", tmp_path / "lm")
    samples, search = tones.speak("ab ba c")[0], {"decoding_method": "beam_search", "head": "ctc", "chunk_size": 8}
    plain, guided = (zipssl.load_recognizer(causal_checkpoint, **search, lm=path) for path in (None, tmp_path / "lm"))
    stream = guided.stream()
    streamed = [word.confidence for word in [*stream.accept(samples), *stream.finish()][-1].words]
    whole, unguided = ([word.confidence for word in each.recognize(samples).words] for each in (guided, plain))
    assert len(whole) == 3 and streamed == pytest.approx(whole, rel=0.01) and max(whole) < min(unguided)
