"""A mix of corpora through the training commands."""

import signal
from functools import partial

import pytest
import torch

from tests.support import succeeding
from tests.train.kit import SIZES, make_corpus, relative_error, train
from tests.train.test_layouts import contents_by_update
from zipssl.tools.diagnose.command import COMMAND as DIAGNOSE
from zipssl.tools.plan import COMMAND as PLAN
from zipssl.tools.report.command import COMMAND as REPORT

WEIGHTS = "--corpus-weight main=0.3 --corpus-weight calls=0.7"


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("calls"), 6, 3, notes=(2, 4), seed=5)


def test_a_mix_is_the_same_run_on_two_ranks_and_through_a_kill(tunes, calls, tmp_path, stage):
    flags = f"--corpus calls={calls} {WEIGHTS} --max-duration 6 --num-updates 14 --save-every-n 4"
    flags += " --overlap-prob 0.3" * (stage == "pretrain")
    whole = train(stage, tunes, tmp_path / "a", f"{flags} --accum-grad 2", spy=())
    last = whole.metrics[-1]
    assert last["calls/hours"] / last["hours"] == pytest.approx(0.7, abs=0.01)
    assert last["calls/hours"] + last["main/hours"] == pytest.approx(last["hours"])

    ranks = train(stage, tunes, tmp_path / "b", f"{flags} --accum-grad 1 --world-size 2", spy=())
    assert contents_by_update(ranks) == contents_by_update(whole)
    assert relative_error(ranks.gradient(), whole.gradient()) < 1e-5

    flags += " --accum-grad 2"
    train(stage, tunes, tmp_path / "c", flags, status=-signal.SIGKILL, signal_at=(10, signal.SIGKILL))
    other = train(stage, tunes, tmp_path / "c", flags.replace("0.7", "0.3"), status=2)
    assert "was 70% calls" in other.stderr and "is now 50% calls" in other.stderr
    assert torch.equal(train(stage, tunes, tmp_path / "c", f"{flags} --num-workers 2").weights(), whole.weights())


def test_each_dev_set_scores_as_it_does_alone(tunes, calls, tmp_path):
    """The rate is so low that the three models keep the weights of --init."""
    first = train("pretrain", tunes, tmp_path / "first", "--num-updates 10 --batch-duration 10")
    flags = f"--init {first.result['checkpoint']} --num-updates 1 --base-lr 1e-9"
    mix = train("pretrain", tunes, tmp_path / "mix", f"{flags} --corpus calls={calls}")
    alone = {"main": first, "calls": train("pretrain", calls, tmp_path / "calls", flags)}
    for name, job in alone.items():
        assert mix.result[f"valid_{name}/loss"] == pytest.approx(job.result["valid_loss"], rel=1e-4)
        assert f"{name}: loss {mix.result[f'valid_{name}/loss']:.3f}" in mix.stderr
    low, high = sorted(job.result["valid_loss"] for job in alone.values())
    assert low < mix.result["valid_loss"] < high
    assert not succeeding(DIAGNOSE.main, mix.result["checkpoint"], "--json").result["data"]["random_targets"]
    assert not succeeding(REPORT.main, mix.folder, "--json").result["unreadable"]


def test_plan_shows_each_share_and_its_epochs(tunes, calls, tmp_path):
    plan_command = partial(PLAN.main, prog="zipssl plan")
    words = f"--corpus main={tunes} --corpus calls={calls} {WEIGHTS} --exp-dir {tmp_path} --num-epochs 10 {SIZES}"
    plan = succeeding(plan_command, *words.split(), "--json").result
    assert [each["share"] for each in plan["corpora"].values()] == [0.7, 0.3]
    for each in plan["corpora"].values():
        assert each["epochs"] * each["hours"] == pytest.approx(each["share"] * 10 * plan["epoch_hours"], rel=0.01)
    assert "calls: 70.0% of the audio drawn" in succeeding(plan_command, *words.split()).output


def test_a_users_task_takes_a_mix(tunes, calls, tmp_path):
    job = train("first_note", tunes, tmp_path / "run", f"--corpus calls={calls} {WEIGHTS} --num-updates 5")
    assert job.metrics[-1]["calls/hours"] / job.metrics[-1]["hours"] == pytest.approx(0.7, abs=0.02)
    assert {"valid_main/loss", "valid_calls/loss"} < job.result.keys()
