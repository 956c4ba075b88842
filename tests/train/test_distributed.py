"""What ranks need on GPUs and clusters: deadlines of our own, a start without fork, and time to save."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
import torch

from tests.support import ROOT, environment
from tests.train.kit import Job, flags_for, read_lines, train, wait_until, weights_of

PAIR = "--world-size 2 --batch-duration 12"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(command, folder, **variables):
    with open(folder / "output", "w") as output:
        env = environment(GLOO_SOCKET_IFNAME="lo", **variables)
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("clean_up_hangs", [False, True])
def test_a_rank_whose_collective_never_ends_names_the_lost_one_and_exits(tunes, tmp_path, clean_up_hangs):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command += ["--master-port", str(free_port()), "--no-python", "sh", "-c"]
    # The shell tells the status, and dies of the SIGTERM with which torchrun would wait for the lost rank.
    command += ['"$@"; echo "rank $RANK ended with $?"; exit 1', "sh", sys.executable, "-m", "tests.train.faults"]
    command += [json.dumps({"stuck_device": [2, 1, clean_up_hangs]})]
    command += flags_for("pretrain", tunes, tmp_path / "run", "--num-updates 9 --rank-timeout 8")
    with started(command, tmp_path) as torchrun:
        assert torchrun.wait(180) == 1
    assert "rank 0 ended with 2" in (tmp_path / "output").read_text()
    for path in (tmp_path / "output", tmp_path / "run/log.txt"):
        assert path.read_text().count("error: rank 1 died, or did not answer within 8 s") == 1


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("memory", "Tried to allocate 2.00 GiB"),
        ("runtime", "CUDA error: an illegal memory access was encountered"),
        ("backend", "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\nCuda failure 2"),
    ],
)
def test_a_ranks_own_fault_in_a_collective_is_reported_as_its_own(tunes, tmp_path, kind, text):
    job = train(
        "pretrain", tunes, tmp_path / "run", f"{PAIR} --num-updates 5", 2, failing_collective=(2, 1, kind, text)
    )
    assert f"error: rank 1 failed on its own device: {' '.join(text.split())}" in job.stderr
    assert "died" not in job.stderr


def test_ranks_that_start_afresh_stop_resume_and_reach_the_bits_of_forked_ones(tunes, tmp_path, stage):
    flags, folder = f"{PAIR} --num-updates 30 --num-workers 1", tmp_path / "run"
    first = Job(stage, tunes, folder, flags, fresh_ranks=())
    wait_until(lambda: len(first.processes()) > 3, "the ranks are starting")
    os.killpg(first.pid, signal.SIGTERM)  # they are still importing torch
    assert f"another run (process {first.pid} on" in train(stage, tunes, folder, flags, 2).stderr
    assert first.wait().result["updates"] == 1

    second = train(stage, tunes, folder, flags, fresh_ranks=())
    assert torch.equal(second.weights(), train(stage, tunes, tmp_path / "forked", flags).weights())
    assert second.stderr.count("resuming from") == 1
    assert (folder / "log.txt").read_text().count("training in fp32") == 2


def test_ranks_that_start_afresh_die_with_their_launcher(tunes, tmp_path):
    job = Job("pretrain", tunes, tmp_path / "run", f"{PAIR} --num-updates 9999 --num-workers 1", fresh_ranks=())
    assert len(job.wait_for_update(1).processes()) >= 5
    os.kill(job.pid, signal.SIGKILL)
    job.wait(-signal.SIGKILL)


@pytest.mark.parametrize(
    "entry",
    [
        "import runpy; runpy.run_module('ssl.pretrain', run_name='__main__', alter_sys=True)",
        "from zipssl.cli import main; main(['pretrain', *sys.argv[1:]])",  # as `zipssl run` starts a stage
    ],
    ids=["module", "stage"],
)
def test_an_error_of_ranks_that_start_afresh_is_given_and_logged_once(tunes, tmp_path, entry):
    (tmp_path / "run/metrics.jsonl").mkdir(parents=True)
    code = f"import sys; from tests.train.faults import fresh_ranks; fresh_ranks(); {entry}"
    command = [sys.executable, "-P", "-c", code, *flags_for("pretrain", tunes, tmp_path / "run", PAIR)]
    with started(command, tmp_path) as launcher:
        assert launcher.wait(180) == 2
    for text in ((tmp_path / "output").read_text(), (tmp_path / "run/log.txt").read_text()):
        assert text.count("error:") == 1 and "Is a directory" in text and "Traceback" not in text


@pytest.mark.parametrize("signalled", ["$(cat step)", "-- -$(cat step)"], ids=["task", "group"])
def test_the_slurm_script_has_the_ranks_save_without_starting_torchruns_countdown(tunes, tmp_path, signalled):
    """torchrun is real, and SLURM's commands are stand-ins. Had it passed the signal on, it would end with status 1."""
    bodies = {
        "srun": 'shift; setsid "$@" & echo $! >step; wait $!; echo $? >status',
        "scancel": f'kill -s "$2" {signalled}',
        "scontrol": 'echo "$@" >>calls; echo 127.0.0.1',
        "torchrun": f'exec {sys.executable} -m torch.distributed.run --local-addr 127.0.0.1 "$@"',
    }
    for name, body in bodies.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"SLURM_JOB_NODELIST": "x", "SLURM_NNODES": 1, "SLURM_JOB_ID": 7, "RANKS_PER_NODE": 2}
    variables |= {"RDZV_PORT": free_port(), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    flags = flags_for("pretrain", tunes, tmp_path / "run", "--batch-duration 12 --num-updates 9999")
    with started([ROOT / "scripts/train.slurm", "ssl.pretrain", *flags], tmp_path, **variables) as job:
        try:
            wait_until(lambda: read_lines(tmp_path / "run/metrics.jsonl") or job.poll() is not None, "it trains")
            job.send_signal(signal.SIGUSR1)
            assert job.wait(120) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(int((tmp_path / "step").read_text()), signal.SIGKILL)
    assert (tmp_path / "status").read_text() == "0\n", (tmp_path / "output").read_text()
    last = read_lines(tmp_path / "run/metrics.jsonl")[-1]["update"]
    assert weights_of(tmp_path / f"run/checkpoints/update-{last:09d}.pt").isfinite().all()
    assert "requeue 7" in (tmp_path / "calls").read_text()
