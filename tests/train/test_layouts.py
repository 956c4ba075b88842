"""Hardware changes only the wall clock."""

import json
import signal
import socket
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.support import environment, run_module
from tests.train.kit import Job, flags_for, make_corpus, read_lines, relative_error, train, weights_of
from zipssl.data.corpus import Corpus


@pytest.fixture
def hardware(device):
    """Flags for the device. Compiling for each run would take minutes."""
    return {"cpu": "", "cuda": "--device cuda --deterministic 1 --compile 0"}[device]


@pytest.fixture
def most_ranks(device):
    return torch.cuda.device_count() if device == "cuda" else 8


def need_ranks(count, most_ranks):
    if count > most_ranks:
        pytest.skip(f"this needs {count} GPUs")


def contents_by_update(job):
    return sorted((line["update"], content) for line in job.seen("train") for content in line["contents"])


def column(job, name):
    return [line[name] for line in job.metrics]


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_ranks_and_accumulation_trade_places_with_the_regularisers_on(
    tunes, tmp_path, stage, reduction, hardware, most_ranks
):
    need_ranks(2, most_ranks)
    flags = f"{hardware} --max-duration 5 --num-updates 20 --loss-reduction {reduction} --ref-duration 10"
    first, *others = [
        train(stage, tunes, tmp_path / f"{ranks}", f"{flags} --world-size {ranks} --accum-grad {4 // ranks}", spy=())
        for ranks in (1, 2, 4)
        if ranks <= most_ranks
    ]
    for other in others:
        assert relative_error(other.gradient(), first.gradient()) < 1e-5
        assert other.metrics[19]["loss"] == pytest.approx(first.metrics[19]["loss"], abs=1e-3)
        assert [line["update"] for line in other.seen("all_reduce") if line["rank"] == 1] == list(range(1, 21))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_the_memory_cap_changes_no_data_rate_or_gradient(tunes, tmp_path, stage, reduction, hardware, most_ranks):
    heads = "--use-ctc 1 --use-transducer 1 --use-attention-decoder 1" if stage == "finetune" else "--crop-duration 2.5"
    flags = f"{hardware} --batch-duration 24 --num-updates 4 --regularisers 0 --loss-reduction {reduction} {heads}"
    whole = train(stage, tunes, tmp_path / "a", f"{flags} --max-duration 100", spy=())
    flags += f" --max-duration 9 --quadratic-duration 9 --world-size {min(2, most_ranks)}"
    split = train(stage, tunes, tmp_path / "b", flags, spy=())
    assert len(split.seen("train")) >= 4 * len(whole.seen("train"))
    assert contents_by_update(split) == contents_by_update(whole)
    assert column(split, "lr") == column(whole, "lr")
    assert relative_error(split.gradient(), whole.gradient()) < 1e-5


def test_the_mean_is_the_sum_over_the_frames_of_all_ranks(tmp_path, stage, hardware, most_ranks):
    need_ranks(2, most_ranks)
    manifests = make_corpus(tmp_path, num_train=2, notes=(4, 60), seed=3)
    flags = f"{hardware} --batch-duration 1000 --num-epochs 1 --world-size 2"
    flags += " --crop-duration 60" * (stage == "pretrain")
    summed, mean = (
        train(stage, manifests, tmp_path / name, f"{flags} --loss-reduction {name}", spy=()) for name in ("sum", "mean")
    )
    frames = [line["frames"] for line in summed.seen("train")]
    assert len(frames) == 2 and max(frames) > 3 * min(frames)
    assert relative_error(mean.gradient(), summed.gradient() / sum(frames)) < 1e-6
    assert column(mean, "loss") == column(summed, "loss")


@pytest.mark.parametrize(("num_train", "ranks"), [(11, 2), (2, 4)])
def test_each_cut_is_used_once_an_epoch_and_scored_once_a_validation(tmp_path, stage, num_train, ranks):
    manifests = make_corpus(tmp_path, num_train, num_dev=3)
    job = train(stage, manifests, tmp_path / "run", f"--batch-duration 7 --num-epochs 3 --world-size {ranks}", spy=())
    # The last update's weights are validated, and then their average.
    for split, times in {"train": 3, "dev": 2}.items():
        corpus = Corpus.of_split(manifests, split)
        used = Counter(cut for line in job.seen(split) for cut in line["cuts"])
        assert used == {corpus.cut_id(row): times for row in range(len(corpus))}


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_killed_run_ends_with_the_same_bits(tunes, tmp_path, stage, reduction, hardware, most_ranks):
    flags = f"--batch-duration 10 --num-updates 16 --save-every-n 3 --num-workers 2 --loss-reduction {reduction}"
    flags += f" {hardware} --world-size {min(2, most_ranks) if reduction == 'sum' else 1}"
    whole = train(stage, tunes, tmp_path / "whole", flags)
    folder = tmp_path / "killed"
    train(stage, tunes, folder, flags, -signal.SIGKILL, die_while_saving=(0,))
    train(stage, tunes, folder, flags, -signal.SIGKILL, signal_at=(5, signal.SIGKILL))
    train(stage, tunes, folder, flags, -signal.SIGKILL, die_while_saving=(9,))
    assert "update-000000006.pt" in train(stage, tunes, folder, flags, -signal.SIGKILL, die_while_saving=(16,)).stderr
    resumed = train(stage, tunes, folder, flags)
    assert torch.equal(resumed.weights(), whole.weights())
    assert column(resumed, "loss") == column(whole, "loss")
    assert not list(folder.rglob("*.partial"))
    assert "is finished" in train(stage, tunes, folder, f"{flags} --start-epoch 1").stderr


def test_a_resume_on_other_ranks_keeps_the_batch_order_and_schedules(tunes, tmp_path, stage, hardware, most_ranks):
    need_ranks(3, most_ranks)
    flags = f"{hardware} --accum-grad 1 --max-duration 6 --num-updates 10"
    whole = train(stage, tunes, tmp_path / "whole", f"{flags} --world-size 2", spy=())
    before = train(stage, tunes, tmp_path / "run", f"{flags} --world-size 2", spy=(), signal_at=(4, signal.SIGTERM))
    after = train(stage, tunes, tmp_path / "run", f"{flags} --world-size 3", spy=())
    assert "the batch stays 12 s" in after.stderr
    assert contents_by_update(before) + contents_by_update(after) == contents_by_update(whole)
    assert column(after, "lr") == column(whole, "lr")


def test_a_resume_with_another_batch_keeps_the_clock(tunes, tmp_path, stage, hardware):
    flags = f"{hardware} --num-epochs 3 --base-lr 0.02"
    train(stage, tunes, tmp_path / "run", f"{flags} --batch-duration 8", signal_at=(4, signal.SIGTERM))
    resumed = train(stage, tunes, tmp_path / "run", f"{flags} --batch-duration 16")
    whole = train(stage, tunes, tmp_path / "whole", f"{flags} --batch-duration 8")
    assert len(resumed.metrics) < 0.7 * len(whole.metrics)
    assert column(resumed, "hours") == sorted(column(resumed, "hours"))
    for name in ("hours", "lr"):
        assert resumed.metrics[-1][name] == whole.metrics[-1][name]


def test_eight_ranks_start_and_finish(tunes, tmp_path):
    assert Job("pretrain", tunes, tmp_path / "run", "--world-size 8 --num-updates 2").wait().result["finished"]


def test_two_torchrun_nodes_survive_a_killed_worker_and_match_one_node(tunes, tmp_path):
    flags = "--batch-duration 12 --num-updates 12 --save-every-n 4"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--nproc-per-node", "1"]
    command += ["--max-restarts", "3", "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}"]
    command += ["--local-addr", "127.0.0.1", "-m", "tests.train.faults"]
    command += [json.dumps({"die_once": [7, 1, str(tmp_path / "died")]})]
    command += flags_for("pretrain", tunes, tmp_path / "nodes", flags)
    with open(tmp_path / "output", "w") as output:
        options = {"env": environment(GLOO_SOCKET_IFNAME="lo"), "stdout": output, "stderr": output, "cwd": tmp_path}
        nodes = [subprocess.Popen(command, **options) for _ in range(2)]
    try:
        single = train("pretrain", tunes, tmp_path / "single", f"{flags} --world-size 2")
        assert [node.wait(240) for node in nodes] == [0, 0], (tmp_path / "output").read_text()
    finally:
        for node in nodes:
            node.kill()
    assert "resuming from" in (tmp_path / "nodes" / "log.txt").read_text()
    assert len(read_lines(tmp_path / "nodes" / "metrics.jsonl")) == 12
    assert torch.equal(weights_of(tmp_path / "nodes" / "pretrain.pt"), single.weights())


def test_a_refusal_under_torchrun_is_one_message_at_the_end(tmp_path):
    words = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2, "-m", "ssl.pretrain"]
    done = run_module("torch.distributed.run", *words, cwd=tmp_path, check=False)
    assert done.returncode and done.stderr.count("error: ") == 1, done.stderr
    assert "manifests.prepare" in "".join(done.stderr.splitlines()[-3:]) and "zipssl/" not in done.stderr
