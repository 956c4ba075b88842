"""What any release wrote opens whole: cuts, codebook, labels, runs in progress and final checkpoints."""

import json
import shlex
import shutil
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
import torch

from tests.releases.interface import keys_in, missing_keys
from tests.support import refusal, succeeding
from zipssl.checkpoint import load_checkpoint, save_checkpoint
from zipssl.cli import main
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import LabelStore

STAGES = ("pretrain", "finetune")
MANIFESTS = Path("data/manifests")
# Only rounding, which differs between processors, may separate our resume from the release's.
WEIGHT_TOLERANCE, LOSS_TOLERANCE = 1e-4, 1e-4


def words_of(release, title):
    return shlex.split(release.commands[title]["command"])


def result_of(*words):
    return succeeding(main, *words, "--json").result


def labels_by_clip(manifest_dir):
    labels = {}
    for split in ("train", "dev"):
        corpus = Corpus.of_split(manifest_dir, split)
        store = LabelStore.open(manifest_dir / "labels", split, corpus)
        labels |= {corpus.audio_path(row).stem: store.get(row).tolist() for row in range(len(corpus))}
    return labels


def leaves(value):
    """Every number and tensor in nested containers, whatever their keys."""
    if isinstance(value, dict | list | tuple):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]
    if isinstance(value, torch.Tensor):
        return [value.numpy().tobytes()]
    return [value] if isinstance(value, int | float) else []


def contents_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("split", ["train", "dev"])
def test_cuts_give_their_audio_and_text(release, split):
    corpus, cuts = Corpus.of_split(MANIFESTS, split), lhotse.load_manifest(MANIFESTS / f"cuts_{split}.jsonl.gz")
    rows = {corpus.cut_id(row): row for row in range(len(corpus))}
    assert rows.keys() == set(cuts.ids) == {path.stem for path in Path("corpus", split).glob("*.flac")}
    for name, row in rows.items():
        assert corpus.text(row) == Path("corpus", split, f"{name}.txt").read_text()
        assert np.array_equal(corpus.load_audio(row), soundfile.read(f"corpus/{split}/{name}.flac", dtype="float32")[0])


def test_labels_are_read_whole_and_kmeans_keeps_them(release):
    stored = json.loads((MANIFESTS / "labels/report.json").read_text())
    labels, before = labels_by_clip(MANIFESTS), contents_of(MANIFESTS / "labels/train")
    train = np.concatenate([each for name, each in labels.items() if name.startswith("train")])
    assert np.bincount(train).tolist() == stored["counts"]
    assert result_of("check")["num_faults"] == 0
    result = result_of("kmeans", "--num-clusters", len(stored["counts"]), "--num-workers", 0)
    assert (result["codebook_hash"], result["counts"]) == (stored["codebook_hash"], stored["counts"])
    assert contents_of(MANIFESTS / "labels/train") == before


def test_the_codebook_gives_new_cuts_the_labels_that_the_release_would(release):
    result_of("prepare", "corpus/dev", "--dev", "corpus/train", "--manifest-dir", "new")
    Path("new/labels").mkdir()
    shutil.copy(MANIFESTS / "labels/codebook.npz", "new/labels")
    result_of("kmeans", "--manifest-dir", "new", "--step", "label", "--num-workers", 0)
    assert labels_by_clip(Path("new")) == labels_by_clip(MANIFESTS)


def test_checkpoints_lose_nothing_in_todays_format(release, tmp_path):
    paths = sorted(release.folder.rglob("*.pt"))
    assert {path.parts[-3] for path in paths} >= {"finished", *STAGES}
    for path in paths:
        save_checkpoint(tmp_path / "again.pt", load_checkpoint(path))
        old, new = (torch.load(each, weights_only=True) for each in (path, tmp_path / "again.pt"))
        assert old.keys() == new.keys()
        torch.testing.assert_close(new["model"], old["model"], atol=0, rtol=0)
        for key in old.keys() - {"format_version"}:
            assert set(leaves(old[key])) <= set(leaves(new[key])), f"{key} of {path}"


@pytest.mark.parametrize("stage", STAGES)
def test_a_stopped_run_ends_where_the_release_ended_it(release, stage):
    outcome = succeeding(main, *words_of(release, stage), "--json")
    assert f"resuming from stopped/{stage}/checkpoints" in outcome.messages
    assert "is ignored" not in outcome.messages and "differ from last time" not in outcome.messages
    assert not missing_keys(release.commands[stage]["keys"], keys_in(outcome.result))

    ours, theirs = Path("stopped", stage), Path("finished", stage)
    weights = [torch.load(folder / f"{stage}.pt", weights_only=True)["model"] for folder in (ours, theirs)]
    torch.testing.assert_close(*weights, atol=WEIGHT_TOLERANCE, rtol=0)
    logs = [map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) for folder in (ours, theirs)]
    for found, expected in zip(*logs, strict=True):
        del expected["audio_s_per_s"]
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=LOSS_TOLERANCE)


def test_a_finished_run_repeats_its_result(release):
    words = [word.replace("stopped/", "finished/") for word in words_of(release, "pretrain")]
    outcome = succeeding(main, *words, "--json")
    assert "is finished" in outcome.messages
    assert outcome.result.items() >= release.results["pretrain"].items()


@pytest.mark.parametrize(
    ("stage", "flags", "named"),
    [
        ("pretrain", "--seed 1", "--seed (was 42, is now 1)"),
        ("pretrain", "--loss-reduction mean", "--loss-reduction (was sum, is now mean)"),
        ("pretrain", "--encoder-dim 12", "--encoder-dim (was 8, is now 12)"),
        ("pretrain", "--logit-temp 0.2", "--logit-temp (was 0.1, is now 0.2)"),
        ("pretrain", "--crop-duration 2", "--crop-duration (was 5.12, is now 2.0)"),
        ("pretrain", "--min-utterance-duration 0.8", "cuts in use (was 10, is now 9)"),
        ("pretrain", "--init finished/pretrain/pretrain.pt", "--init"),
        ("finetune", "--init finished/pretrain/checkpoints/update-000000056.pt", "--init"),
        ("finetune", "--use-transducer 0", "--use-transducer"),
        ("finetune", "--output-rate 50", "--output-rate"),
    ],
)
def test_a_resume_with_other_flags_is_refused(release, stage, flags, named):
    before = contents_of("stopped")
    assert named in refusal(main, *words_of(release, stage), *flags.split())
    assert contents_of("stopped") == before


def test_a_resume_with_other_labels_is_refused(release):
    result_of("kmeans", "--label-dir", "other", "--num-clusters", 5, "--num-workers", 0)
    message = refusal(main, *words_of(release, "pretrain"), "--label-dir", "other")
    assert "label classes (was 6, is now 5)" in message and "codebook (was " in message


@pytest.mark.parametrize("change", ["cuts", "transcripts"])
def test_a_resume_with_another_corpus_is_refused(release, change):
    if change == "cuts":
        for path in Path("corpus/train").glob("train00.*"):
            path.unlink()
    else:
        Path("corpus/train/train00.txt").write_text("mi mi")
    result_of("prepare", "corpus/train", "--dev", "corpus/dev", "--manifest-dir", "other")
    assert f"{change} (was " in refusal(main, *words_of(release, "finetune"), "--manifest-dir", "other")


def test_the_final_checkpoint_decodes_and_transcribes_as_it_did(release):
    assert result_of(*words_of(release, "decode")).items() >= release.results["decode"].items()
    files = result_of(*words_of(release, "transcribe"))["files"]
    for found, expected in zip(files, release.results["transcribe"]["files"], strict=True):
        assert found["text"] == expected["text"] == Path(expected["audio"]).with_suffix(".txt").read_text()
        pairs = zip(found["words"], expected["words"], strict=True)
        assert all(word.items() >= stored.items() for word, stored in pairs)  # A word may gain keys.


def test_report_reads_the_runs(release):
    result = result_of(*words_of(release, "report"))
    assert not result["unreadable"]
    updates = sorted((run["stage"], run["updates"]) for run in result["runs"] if run["status"] == "finished")
    assert updates == [(stage, release.results[stage]["updates"]) for stage in sorted(STAGES)]
    assert len(result["runs"]) == 4


@pytest.mark.parametrize("stage", STAGES)
def test_diagnose_reads_a_run_in_progress(release, stage):
    (path,) = Path("stopped", stage, "checkpoints").iterdir()
    result = result_of("diagnose", path, "--duration", 4)
    assert result["healthy"] and result["modules"]
