import gzip

import numpy as np
import pytest

from tests.manifests.corpora import (
    entries,
    lhotse_cut,
    noise,
    recording,
    run_check,
    supervision,
    write,
    write_audio,
    write_lines,
)
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import write_labels


def test_every_fault_is_listed_and_the_clean_copy_has_none(tmp_path):
    for name in ["good", "labelled", "twice", "rate", "length", "beyond", "outside", "labels", "shared", "dev"]:
        write_audio(tmp_path / f"{name}.wav")
    write(tmp_path / "garbage.wav", "no audio")
    write_audio(tmp_path / "silent.wav", samples=np.zeros(16000))
    write_audio(
        tmp_path / "nan.wav", samples=np.where(np.arange(16000) == 9000, np.nan, noise(1)[:, 0]), subtype="FLOAT"
    )

    def cut(name, **fields):
        return lhotse_cut(name, f"{name}.wav", **fields)

    faulty = [
        ("wrong labels", cut("labels", custom={"kmeans": "1 " * 99})),
        ("duplicate id", cut("twice", id="good")),
        ("missing audio", cut("absent")),
        ("unreadable audio", cut("garbage")),
        ("wrong rate", cut("rate", recording=recording("rate.wav", rate=8000))),
        ("wrong duration", cut("length", seconds=1.3)),
        ("wrong duration", cut("beyond", start=0.5)),
        ("NaN", cut("nan")),
        ("silence", cut("silent")),
        ("supervision outside cut", cut("outside", supervisions=[supervision("s", 0.5, 1.0, "late")])),
        ("recording in train and dev", cut("shared", duration=0.5)),
        ("invalid entry", cut("negative", duration=-1)),
    ]
    sound = [cut(name, text="é", custom={"kmeans": "7 " * 49, "mine": 1}) for name in ("good", "labelled")]
    out = tmp_path / "manifests"
    train = write_lines(out / "cuts_train.jsonl.gz", sound + [cut for _, cut in faulty])
    train.write_bytes(train.read_bytes() + gzip.compress(b"{broken\n"))
    write_lines(out / "cuts_dev.jsonl.gz", [cut("dev"), cut("shared", id="rest", start=0.5, duration=0.5)])

    outcome = run_check("--manifest-dir", out)
    expected = [(kind, cut["id"]) for kind, cut in faulty] + [("invalid entry", None)]
    assert outcome.status == 1
    assert [(fault["kind"], fault["cut"]) for fault in outcome.result["faults"]] == expected
    assert [fault["place"] for fault in outcome.result["faults"]] == [f"{train}, line {n}" for n in range(3, 16)]

    clean = tmp_path / "far" / "away"
    assert run_check("--manifest-dir", out, "--clean-dir", clean).status == 0
    assert [entry["id"] for entry in entries(clean)] == ["good", "labelled", "dev", "rest"]
    assert entries(clean)[0]["custom"] == sound[0]["custom"]
    again = run_check("--manifest-dir", clean)
    assert again.status == 0 and again.result["num_faults"] == 0
    assert run_check("--manifest-dir", out, "--clean-dir", out).status == 2


def test_duration_statistics(tmp_path):
    audio = write_audio(tmp_path / "a.wav", 10)
    cuts = [lhotse_cut(str(n), audio, 10, duration=n / 10) for n in range(1, 101)]
    figures = run_check("--cuts", write_lines(tmp_path / "cuts.jsonl", cuts)).result["splits"]["cuts"]
    assert figures["hours"] == pytest.approx(505 / 3600)
    expected = {"min": 0.1, "p5": 0.5, "median": 5.0, "p95": 9.5, "p99": 9.9, "max": 10.0, "mean": 5.05}
    assert figures["duration_s"] == pytest.approx(expected)


def test_stored_labels_of_other_cuts_and_a_broken_file_are_faults(tmp_path):
    audio = write_audio(tmp_path / "a.wav", 2)
    train = write_lines(tmp_path / "cuts_train.jsonl.gz", [lhotse_cut("a", audio, 2, duration=1)])
    identity = {"rate_hz": 50, "num_classes": 2, "codebook_hash": "x"}
    write_labels(tmp_path / "labels", "train", Corpus.open(train), lambda _: np.zeros(50, int), **identity)
    write_lines(train, [lhotse_cut("a", audio, 2)])
    (tmp_path / "cuts_dev.jsonl.gz").write_bytes(train.read_bytes()[:-20])
    result = run_check("--manifest-dir", tmp_path).result
    assert result["counts"] == {"unreadable manifest": 1, "wrong labels": 1}
    assert "cut a has 50 labels" in result["faults"][1]["message"]
    assert run_check("--manifest-dir", tmp_path / "nowhere").status == 2
