"""A user's own task gets the planner, the ranks, the resume and the guards."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import zipssl
from manifests.prepare import COMMAND as PREPARE
from tests.custom.first_note import NOTES, FirstNote
from tests.support import ROOT, environment, succeeding
from tests.train.kit import QUIET, flags_for, make_corpus, relative_error, train
from zipssl.data.corpus import Corpus
from zipssl.tools.demo import CORPUS

STAGE = "first_note"


@pytest.fixture(scope="module")
def tunes(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("tunes"), num_train=40, num_dev=8, notes=(2, 4))


def run(task, tunes, folder, flags="--num-updates 2", **settings):
    return zipssl.train(task, flags_for(STAGE, tunes, folder, f"--batch-duration 8 {flags}"), **settings)


def test_it_learns_and_its_checkpoint_gives_the_same_predictions(tunes, tmp_path):
    task = FirstNote()
    result = run(task, tunes, tmp_path, "--num-updates 80")
    assert result["finished"] and result["valid_accuracy"] == 1
    encoder, head = zipssl.load_encoder(result["checkpoint"]), task.load_head(result["checkpoint"])
    dev, loss = Corpus.of_split(tunes, "dev"), 0.0
    for row in range(len(dev)):
        logits = task.logits(head, encoder(torch.from_numpy(dev.load_audio(row)))[0])
        loss -= logits.log_softmax(dim=1)[0, NOTES.index(dev.cut(row).text.split()[0])].item() / len(dev)
    assert loss == pytest.approx(result["valid_loss"], rel=0.02)  # training rounds its filterbanks to fp16


def test_ranks_and_accumulation_trade_places(tunes, tmp_path):
    flags = "--max-duration 5 --num-updates 3"
    one, two = (
        train(STAGE, tunes, tmp_path / f"{ranks}", f"{flags} --world-size {ranks} --accum-grad {2 // ranks}", spy=())
        for ranks in (1, 2)
    )
    assert relative_error(two.gradient(), one.gradient()) < 1e-5


def test_a_killed_run_resumes_to_the_same_bits(tunes, tmp_path):
    flags = "--batch-duration 8 --num-updates 12 --save-every-n 3"
    whole = train(STAGE, tunes, tmp_path / "whole", flags)
    train(STAGE, tunes, tmp_path / "cut", flags, -signal.SIGKILL, signal_at=(9, signal.SIGKILL))
    resumed = train(STAGE, tunes, tmp_path / "cut", flags, spy=())
    assert resumed.seen("train")[0]["update"] > 1 and torch.equal(resumed.weights(), whole.weights())


def test_it_survives_a_nan_and_a_full_device(tunes, tmp_path):
    flags = "--batch-duration 12 --num-updates 5"
    job = train(STAGE, tunes, tmp_path / "run", flags, not_finite=([2], 0), small_memory=(6, 0))
    assert [event["update"] for event in job.events("skipped_update")] == [2] and "ran out of memory" in job.stderr
    assert job.result["finished"] and job.weights().isfinite().all()


def test_sequences_arrive_padded_with_their_lengths(tunes, tmp_path):
    class Spelling(FirstNote):
        metrics = ()

        def target(self, cut):
            return [1 + NOTES.index(word) for word in cut.text.split()]

        def losses(self, head, batch):
            assert torch.equal((batch.targets > 0).sum(dim=1), batch.target_lengths)
            assert not any(row[length:].any() for row, length in zip(batch.frames, batch.lengths, strict=True))
            return {"loss": head(batch.frames).square().sum(), "count": batch.target_lengths.sum()}

    assert run(Spelling(), tunes, tmp_path)["updates"] == 2


def test_float_targets_stay_floats_beside_whole_and_empty_ones(tunes, tmp_path):
    seen = set()

    class Regression(FirstNote):
        metrics = ("masked_accuracy",)  # pretraining has a metric of this name too

        def target(self, cut):
            return {"do": [], "re": [1]}.get(cut.text.split()[0], [0.5, 0.25])

        def losses(self, head, batch):
            assert batch.targets.dtype == torch.float32
            seen.update(tuple(row[:n].tolist()) for row, n in zip(batch.targets, batch.target_lengths, strict=True))
            return {"loss": head(batch.frames).square().sum(), "count": len(batch.frames), "masked_accuracy": 0}

    assert run(Regression(), tunes, tmp_path)["valid_masked_accuracy"] == 0
    assert seen == {(), (1,), (0.5, 0.25)}


def test_flags_win_over_settings(tunes, tmp_path):
    assert run(FirstNote(), tunes, tmp_path / "a", "--num-updates 1", num_updates=3)["updates"] == 1
    assert run(FirstNote(), tunes, tmp_path / "b", "--num-epochs 1", num_updates=300)["updates"] < 20


def test_a_resume_with_other_targets_is_refused(tunes, tmp_path):
    run(FirstNote(), tunes, tmp_path)
    with pytest.raises(zipssl.UserError, match="targets"):
        run(type("Other", (FirstNote,), {"target": lambda *_: 1})(), tunes, tmp_path, "--num-updates 4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "pretrain"}, "cannot be named"),
        ({"chance_loss": 0}, "positive `chance_loss`"),
        ({"metrics": "accuracy"}, "`metrics` cannot be"),
        ({"metrics": ("recall",)}, "no single number for 'recall'"),
        ({"target": lambda *_: "do"}, "is 'do'"),
        ({"target": lambda *_: [[1], [2, 3]]}, "Return a finite number"),
        ({"target": lambda *_: None}, "None for every cut"),
        ({"build_head": lambda _, dim: nn.BatchNorm1d(dim)}, "Use LayerNorm"),
        ({"losses": lambda *_: torch.zeros(())}, "no single number for 'loss'"),
        ({"losses": lambda *_: {"loss": 1.0, "count": 1, "accuracy": 1}}, "has no gradient"),
    ],
)
def test_a_mistake_in_the_task_is_named(tunes, tmp_path, changes, message):
    with pytest.raises(zipssl.UserError, match=message):
        run(type("Faulty", (FirstNote,), changes)(), tunes, tmp_path)


def test_the_example_trains_on_a_pretrained_encoder(tunes, tmp_path):
    example = ROOT / "examples/classify_speakers.py"
    assert len(example.read_text().splitlines()) < 80
    for table, every in {"train.tsv": 4, "dev.tsv": 1}.items():
        header, *rows = (CORPUS / table).read_text().splitlines()
        rows = [f"{CORPUS}/{row}" for row in rows if "en-us" in row and row.split("\t")[3][-1] == "1"]
        (tmp_path / table).write_text("\n".join([header, *rows[::every]]))
    succeeding(PREPARE.main, tmp_path / "train.tsv", "--dev", tmp_path / "dev.tsv", "--manifest-dir", tmp_path / "cuts")
    pretrained = train("pretrain", tunes, tmp_path / "pretrain", "--batch-duration 8 --num-updates 2").result
    flags = f"--manifest-dir cuts --init {pretrained['checkpoint']} {QUIET} --batch-duration 12 --num-updates 40"
    command = [sys.executable, example, *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["valid_accuracy"] > 0.9  # between a high and a low synthetic voice
    assert (tmp_path / "exp/speakers/speakers.pt").is_file()
