"""Which path a run takes, how large its micro-batches are, and what it keeps of both."""

import re
import signal

import pytest
import torch

from scripts.benchmarks.counting.updates import UpdateCounter
from tests.support import succeeding
from tests.train.kit import SIZES, Job, relative_error, train
from zipssl.cli import main
from zipssl.compiling import compiled
from zipssl.tools.selftest.runs import OWN_SIZES, SMALL_MODEL

SHORT = "--batch-duration 24 --num-updates 6"


def losses(job):
    return [line["loss"] for line in job.metrics]


def test_a_compiled_run_follows_the_default_one_and_resumes_with_the_same_bits(tunes, tmp_path, device):
    """This one really compiles, which takes minutes unless the cache has the code."""
    flags = f"{SMALL_MODEL} {OWN_SIZES['zipformer']} --device {device} --deterministic 1"
    flags += " --batch-duration 20 --num-updates 8 --save-every-n 3"

    def compiled_run(name, status=0, **faults):
        return Job("finetune", tunes, tmp_path / name, f"{flags} --compile 1", **faults).wait(status, timeout_s=1200)

    whole = compiled_run("whole")
    compiled_run("run", -signal.SIGKILL, signal_at=(5, signal.SIGKILL))
    resumed = compiled_run("run")
    assert resumed.result["path"] == whole.result["path"] == "compiled", whole.stderr
    assert torch.equal(resumed.weights(), whole.weights())
    default = train("finetune", tunes, tmp_path / "default", f"{flags} --compile 0")
    assert losses(whole) == pytest.approx(losses(default), rel=1e-2)


def test_ranks_and_accumulation_trade_places_on_the_compiled_path(tunes, tmp_path):
    flags = "--compile 1 --max-duration 12 --num-updates 3"
    one, two = (
        train("pretrain", tunes, tmp_path / name, f"{flags} --{name} 2 {more}", uncompiled=(), spy=())
        for name, more in {"accum-grad": "", "world-size": "--accum-grad 1"}.items()
    )
    assert one.result["path"] == two.result["path"] == "compiled"
    assert relative_error(two.gradient(), one.gradient()) < 1e-5


def test_if_one_ranks_fast_path_is_wrong_all_take_the_plain_one(tunes, tmp_path, stage):
    flags = f"{SHORT} --world-size 2"
    sound = train(stage, tunes, tmp_path / "sound", flags, spy=())
    faulty = train(stage, tunes, tmp_path / "faulty", flags, spy=(), wrong_hand_written_gradient=(1,))
    (event,) = faulty.events("fallback")
    assert re.search(r"every rank .* failed on rank 1: the gradient", event["text"])
    assert (sound.result["path"], faulty.result["path"]) == ("hand-written", "plain")
    assert relative_error(faulty.gradient(), sound.gradient()) < 1e-4


def test_without_a_compiler_the_run_goes_on_and_says_why(tunes, tmp_path):
    flags = f"{SHORT} --downsampling-factor 2,2 --compile 1"
    job = train("pretrain", tunes, tmp_path / "run", flags, no_compiler=(tmp_path / "cache",))
    assert job.result["path"] == "plain" and job.result["finished"]
    assert "no-such-compiler" in job.events("fallback")[0]["text"]


def test_a_wrong_compiled_optimiser_is_not_used(tunes, tmp_path):
    job = train("pretrain", tunes, tmp_path / "run", f"{SHORT} --compile 1", uncompiled=("optimiser",))
    assert "the optimiser's step is off" in job.events("fallback")[0]["text"]
    assert losses(job) == pytest.approx(losses(train("pretrain", tunes, tmp_path / "sound", SHORT)), rel=1e-3)


def test_a_compiler_that_fails_later_costs_only_speed(tunes, tmp_path):
    job = train("pretrain", tunes, tmp_path / "run", f"{SHORT} --compile 1", uncompiled=("later",))
    assert "plain path from now on" in job.stderr and "no kernel for so large a batch" in job.stderr
    assert losses(job) == pytest.approx(losses(train("pretrain", tunes, tmp_path / "sound", SHORT)), rel=1e-3)


def test_the_cap_stays_below_a_size_that_does_not_compile(tunes, tmp_path):
    flags = "--compile 1 --batch-duration 200 --max-duration auto --num-updates 1"
    job = train("pretrain", tunes, tmp_path / "run", flags, uncompiled=("large",))
    assert float(re.search(r"auto chose (\S+) s", job.stderr)[1]) < 50 and job.result["finished"]


def test_compiling_may_take_longer_than_the_rank_timeout(tunes, tmp_path):
    flags = f"{SHORT} --compile 1 --world-size 2 --rank-timeout 8"
    assert train("pretrain", tunes, tmp_path / "run", flags, uncompiled=(), slow_compiler=(1, 12)).result["finished"]


def test_a_nan_that_is_too_large_to_replay_is_not_blamed_on_the_hardware(tunes, tmp_path):
    job = train("pretrain", tunes, tmp_path / "run", SHORT, not_finite=([2], 0), no_room_for_the_plain_modules=())
    (event,) = job.events("skipped_update")
    assert "--inf-check 1 finds it; cuts: " in event["text"] and "hardware" not in event["text"]


def test_a_resume_after_running_out_of_memory_has_the_same_bits(tunes, tmp_path, stage):
    """The resumed run meets no shortage, so it must remember the cap. The first lowers it twice, with batches ahead."""
    flags = "--world-size 2 --batch-duration 50 --num-updates 8 --num-workers 1"
    whole = train(stage, tunes, tmp_path / "whole", flags, small_memory=(9, 1))
    first = train(stage, tunes, tmp_path / "run", flags, small_memory=(9, 1), signal_at=(5, signal.SIGTERM))
    assert first.stderr.count("ran out of memory") == whole.stderr.count("ran out of memory") >= 2
    resumed = train(stage, tunes, tmp_path / "run", flags)
    assert "rank 1 keeps to --max-duration" in resumed.stderr
    assert torch.equal(resumed.weights(), whole.weights())


def test_the_cap_that_was_found_is_kept_until_the_layout_changes(tunes, tmp_path):
    flags, folder = "--batch-duration 60 --max-duration auto --num-updates", tmp_path / "run"
    first = train("pretrain", tunes, folder, f"{flags} 1", small_memory=(15, 0))
    cap_s = re.search(r"auto chose (\S+) s", first.stderr)[1]
    assert f"auto keeps {cap_s} s" in train("pretrain", tunes, folder, f"{flags} 2").stderr
    assert "auto chose 45 s" in train("pretrain", tunes, folder, f"{flags} 3 --world-size 2").stderr


@pytest.mark.parametrize(
    ("flags", "cap"),
    [("--device cuda", "auto"), ("--device cuda --max-duration 30", 30), ("--device cuda --accum-grad 2", 80)],
)
def test_on_a_gpu_the_micro_batch_fills_the_memory_unless_it_sets_the_batch(tunes, tmp_path, flags, cap):
    words = ["plan", *flags.split(), "--manifest-dir", tunes, "--exp-dir", tmp_path / "run", "--json"]
    assert succeeding(main, *words).result["max_duration"] == cap


@pytest.mark.parametrize(
    ("stage", "flags"),
    [("pretrain", "--loss-reduction mean"), ("finetune", ""), ("finetune", "--use-ctc 0 --use-transducer 1")],
)
def test_an_update_waits_for_the_device_once(tunes, monkeypatch, stage, flags):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    compiled.cache_clear()
    tallies = UpdateCounter().count(stage, tunes, f"{SIZES} --batch-duration 30 --max-duration 20 {flags}", [4000] * 2)
    compiled.cache_clear()
    assert [tally.syncs for tally in tallies] == [1, 1]
