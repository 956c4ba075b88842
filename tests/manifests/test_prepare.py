"""The dev set, merging, long recordings, repeated runs, and faulty input."""

import os
import random
import shutil
import subprocess

import numpy as np
import pytest

from tests.manifests.corpora import (
    cuts_of,
    entries,
    lhotse_cut,
    noise,
    prepared,
    refusal,
    run_check,
    run_prepare,
    write,
    write_audio,
    write_lines,
)
from tests.support import run_json
from zipssl.data.corpus import Corpus


def segments(folder, speaker_of, text_of=lambda r, c: "", recordings=40, cuts=4):
    """A table of `cuts` one-second segments from each of so many recordings."""
    write_audio(folder / "r0.wav", cuts)
    for index in range(1, recordings):
        os.link(folder / "r0.wav", folder / f"r{index}.wav")
    rows = [
        f"r{r}.wav,{c},{c + 1},{speaker_of(r, c)},{text_of(r, c)}\n" for r in range(recordings) for c in range(cuts)
    ]
    return write(folder / "list.csv", "path,start,end,speaker,text\n" + "".join(rows))


def values(out, split, field):
    return {getattr(cut, field) for cut in cuts_of(out, [split]).values()}


@pytest.mark.parametrize(
    ("speaker_of", "unit"),
    [
        (lambda r, c: r // 2, "speaker"),
        (lambda r, c: r % 3, "recording"),
        (lambda r, c: "", "recording"),
        (lambda r, c: f"{r}-{c % 2}", "recording"),
    ],
    ids=["many speakers", "few speakers", "no speakers", "conversations"],
)
def test_dev_is_held_out_by_speaker_or_recording(speaker_of, unit, tmp_path):
    out = tmp_path / "out"
    result = run_prepare(out, segments(tmp_path / "corpus", speaker_of), "--dev-fraction", 0.1).result
    assert result["held_out_by"] == unit and (result["train"]["cuts"], result["dev"]["cuts"]) == (144, 16)
    assert not values(out, "train", "file") & values(out, "dev", "file")
    assert unit != "speaker" or not values(out, "train", "speaker") & values(out, "dev", "speaker")


def test_dev_depends_on_the_seed_but_not_on_order_or_place(tmp_path):
    source = segments(tmp_path / "corpus", lambda r, c: "")

    def dev(source, *flags):
        run_prepare(tmp_path / "out", source, *flags)
        return set(cuts_of(tmp_path / "out", ["dev"]))

    first = dev(source)
    assert dev(source, "--seed", 1) != first
    header, *rows = source.read_text().splitlines(keepends=True)
    random.Random(0).shuffle(rows)
    write(source, header + "".join(rows))
    assert dev(source.parent.rename(tmp_path / "elsewhere") / "list.csv") == first


@pytest.mark.parametrize(
    ("text_of", "total"),
    [
        (lambda r, c: "x" * (r < 2), 8),
        (lambda r, c: "x" * (r < 10 and c == 0), 10),
        (lambda r, c: "x" * (r == 0), 4),
        (lambda r, c: "x" * (r < 2 and c == 0), 2),
    ],
    ids=["one speaker's", "scattered", "one recording's", "two"],
)
def test_dev_gets_some_of_a_few_transcripts_and_leaves_the_rest(text_of, total, tmp_path):
    source = segments(tmp_path / "corpus", lambda r, c: r // 2, text_of)
    for seed in range(3):
        result = run_prepare(tmp_path / "out", source, "--seed", seed).result
        assert 1 <= result["dev"]["transcribed_cuts"] <= total / 2
        assert result["dev"]["transcribed_cuts"] + result["train"]["transcribed_cuts"] == total


def test_a_dev_fraction_of_zero_holds_nothing_out(tmp_path):
    corpus = segments(tmp_path / "corpus", lambda r, c: r, lambda r, c: "a word")
    outcome = run_prepare(tmp_path / "out", corpus, "--dev-fraction", 0)
    assert (outcome.result["train"]["cuts"], outcome.result["dev"]["cuts"]) == (160, 0)
    assert "warning" not in outcome.messages


def test_merging_keeps_audio_once_and_ids_apart(tmp_path):
    for name in ["big/a.wav", "big/b.wav", "big/c.wav", "big/held/d.wav", "other/a.wav"]:
        write_audio(tmp_path / name)
    transcripts = write(tmp_path / "few.csv", "path,text\nbig/b.wav,yes\nbig/b.wav,yes\n")
    out = tmp_path / "out"
    result = run_prepare(out, tmp_path / "big", transcripts, tmp_path / "other", "--dev", tmp_path / "big/held").result
    train = {name: cut.text for name, cut in cuts_of(out, ["train"]).items()}
    assert train == {"big-a": None, "b": "yes", "c": None, "other-a": None}
    assert list(cuts_of(out, ["dev"])) == ["d"] and result["duplicates"] == 3
    assert result["train"]["transcribed_hours"] == pytest.approx(1 / 3600)


def test_namesake_recordings_get_their_own_ids(tmp_path):
    for folder in "ab":
        write_audio(tmp_path / folder / "tape.wav", 2.0)
    run_prepare(tmp_path / "out", write(tmp_path / "t.csv", "id,path,start,end\nx,a/tape.wav,0,1\ny,b/tape.wav,0,1\n"))
    assert len({entry["recording"]["id"] for entry in entries(tmp_path / "out")}) == 2


def test_long_recordings_are_cut_at_pauses_unless_transcribed(tmp_path):
    rate, bursts = 8000, [(3.0, 9.0), (9.4, 16.0), (16.4, 21.0), (31.0, 35.0)]
    samples = noise(40, rate) * 1e-3
    for start, end in bursts:
        samples[int(start * rate) : int(end * rate)] *= 1e3
    write_audio(tmp_path / "corpus" / "tape.wav", rate=rate, samples=samples)
    write_audio(tmp_path / "corpus" / "told.wav", rate=rate, samples=samples)
    write(tmp_path / "corpus" / "told.txt", "a long story")
    cuts = prepared(tmp_path / "out", tmp_path / "corpus", "--max-cut-duration", 10)
    assert cuts.pop("told").duration == 40
    pieces = sorted((cut.start, cut.start + cut.duration) for cut in cuts.values())
    assert len(pieces) == len(bursts)
    for (start, end), (sound_start, sound_end) in zip(pieces, bursts, strict=True):
        assert sound_start - 0.4 <= start <= sound_start and sound_end <= end <= sound_end + 0.4


def test_repeating_changes_nothing_and_a_change_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        write_audio(tmp_path / f"{name}.sph", format="NIST")
    out = tmp_path / "data" / "manifests"  # Inside the corpus, with the stored copies of its audio.
    first = prepared(out, ".")
    before = {
        path: path.stat().st_mtime_ns for path in [*out.glob("cuts_*"), *out.rglob("*.bin"), *out.rglob("*.flac")]
    }
    assert prepared(out, ".") == first
    write(tmp_path / "broken.wav", "no audio")
    refusal(out, ".")
    assert "would be written over" in refusal(out, out / "cuts_train.jsonl.gz")
    assert before == {path: path.stat().st_mtime_ns for path in before}

    write_audio(tmp_path / "broken.wav")
    old = {path.name: path.read_bytes() for path in out.glob("cuts_*")}
    assert "have changed" in run_prepare(out, ".").messages and len(cuts_of(out)) == 4
    assert all(old[name] in {path.read_bytes() for path in out.rglob(name)} for name in old)
    assert prepared(tmp_path / ".copy", out) == cuts_of(out)


def test_missing_and_empty_corpora(tmp_path):
    out = tmp_path / "data" / "out"
    assert "nowhere does not exist" in refusal(out, tmp_path / "nowhere")
    write(tmp_path / "empty" / "notes.txt", "nothing yet")
    assert "holds no audio" in refusal(out, tmp_path / "empty")
    assert "is empty" in refusal(out, write(tmp_path / "blank.csv", "\n"))
    assert "no known corpus format" in refusal(out, tmp_path / "empty" / "notes.txt")
    assert "--audio-root" in refusal(out, write(tmp_path / "list.csv", "path\nx/a.wav\n"))
    assert not out.parent.exists()
    write_audio(tmp_path / "far" / "away" / "a.wav")
    assert list(prepared(out, tmp_path / "list.csv", "--audio-root", tmp_path / "far" / "away")) == ["a"]


def test_a_few_unreadable_files_are_listed_and_many_stop_the_run(tmp_path):
    corpus, out = tmp_path / "corpus", tmp_path / "out"
    whole = write_audio(corpus / "good.wav").read_bytes()
    (corpus / "short.wav").write_bytes(whole[: len(whole) // 2])
    assert "short.wav is cut short" in refusal(out, corpus)
    for index in range(20):
        os.link(corpus / "good.wav", corpus / f"{index}.wav")
    outcome = run_prepare(out, corpus)
    assert outcome.result["skipped"] == 1 and "short.wav" in outcome.messages
    assert (out / "skipped.txt").read_text().startswith("short\t") and len(cuts_of(out)) == 21


def test_a_manifest_may_be_trusted_without_its_audio(tmp_path):
    source = write_lines(tmp_path / "cuts.jsonl", [lhotse_cut(name, f"/absent/{name}.wav") for name in "abc"])
    assert "/absent/a.wav does not exist" in refusal(tmp_path / "out", source)
    assert prepared(tmp_path / "out", source, "--trust-manifests").keys() == set("abc")


def test_lhotse_loads_what_the_command_writes(tmp_path):
    import lhotse

    corpus = tmp_path / "corpus"
    write_audio(corpus / "a.wav", 1.0)
    write_audio(corpus / "b.flac", 1.5, 44100, channels=2)
    write_audio(corpus / "c.sph", 1.25, 8000, format="NIST")
    write_audio(corpus / "d.mp3", 1.0, 48000)
    write_audio(corpus / "e.ogg", 2.0, 22050)
    write_audio(corpus / "f.opus", 1.0, 48000, format="OGG", subtype="OPUS")
    write_audio(corpus / "g.wav", 2.0, channels=2)
    write(corpus / "b.txt", "two channels")
    write(corpus / "parts.csv", "path,start,end,channel,text\ng.wav,0.5,1.5,1,right\n")
    result = run_json("manifests.prepare", "corpus", cwd=tmp_path)
    out = tmp_path / "data" / "manifests"
    assert result["train"]["cuts"] + result["dev"]["cuts"] == 7 and run_check("--manifest-dir", out).status == 0
    for split in ("train", "dev"):
        cuts, ours = lhotse.load_manifest(out / f"cuts_{split}.jsonl.gz"), Corpus.of_split(out, split)
        lhotse.validate(cuts, read_data=True)
        for row in range(len(ours)):
            cut = cuts[ours.cut_id(row)]
            assert len(ours.load_audio(row)) == round(cut.duration * 16000)
            if cut.sampling_rate == 16000:
                np.testing.assert_allclose(ours.load_audio(row), cut.load_audio()[0], atol=1e-6)

    cuts = lhotse.load_manifest(out / "cuts_train.jsonl.gz").to_eager()
    cuts.to_file(tmp_path / "theirs.jsonl.gz")
    assert prepared(tmp_path / "again", tmp_path / "theirs.jsonl.gz") == cuts_of(out, ["train"])


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
def test_other_audio_goes_through_ffmpeg_once(tmp_path, monkeypatch):
    (tmp_path / "corpus").mkdir()
    source, target = write_audio(tmp_path / "a.wav", samples=noise(1)), tmp_path / "corpus" / "memo.m4a"
    subprocess.run(["ffmpeg", "-v", "error", "-i", source, "-c:a", "alac", target], check=True)
    run_prepare(tmp_path / "out", tmp_path / "corpus")
    monkeypatch.setenv("PATH", "")
    np.testing.assert_allclose(Corpus.of_split(tmp_path / "out", "train").load_audio(0), noise(1)[:, 0], atol=1e-4)
    assert "install ffmpeg" in refusal(tmp_path / "other", tmp_path / "corpus")
