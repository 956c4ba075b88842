"""Sharing the work between processes, and going on after a kill."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from kmeans.workers import parallel_map
from tests.kmeans.tones import prepare, read_labels, write_tones
from tests.support import environment, run_module
from zipssl.errors import UserError


@pytest.fixture(scope="module")
def long_tones(tmp_path_factory):
    """Two shards of train."""
    root = tmp_path_factory.mktemp("long")
    write_tones(root / "train", 14, seed=0, repeats=29)
    write_tones(root / "dev", 1, seed=1)
    prepare(root)
    return root


def flags_of(root, folder):
    return ["--manifest-dir", root / "manifests", "--label-dir", folder, "--num-clusters", 12, "--max-frames", 2000]


def test_the_number_of_workers_changes_nothing(kmeans, tones, folder, tmp_path, small_shards, monkeypatch):
    monkeypatch.setattr("kmeans.dump._CUTS_PER_JOB", 2)
    kmeans("--max-frames", 900, "--num-workers", 1)
    assert kmeans("--max-frames", 900, "--num-workers", 3, "--label-dir", tmp_path / "three")["shards_labelled"] == 7
    assert read_labels(tones, folder) == read_labels(tones, tmp_path / "three")


def test_only_missing_and_damaged_shards_are_redone(kmeans, tones, folder, small_shards):
    kmeans()
    before = read_labels(tones, folder)
    (folder / "train/shard-0001.labels").unlink()
    os.truncate(folder / "train/shard-0004.labels", 100)
    abandoned = folder / "train/.shard-0001.labels.0a0a.partial"
    abandoned.write_bytes(b"left by a kill")
    assert kmeans()["shards_labelled"] == 2
    assert read_labels(tones, folder) == before
    assert not abandoned.exists()


def test_killed_and_repeated_gives_the_same_labels(kmeans, long_tones, folder, tmp_path):
    kmeans(*flags_of(long_tones, tmp_path / "whole"))
    (folder / "train").mkdir(parents=True)
    command = [sys.executable, "-m", "ssl.kmeans", *map(str, flags_of(long_tones, folder))]
    with open(folder / "train/.claims", "a") as claims:
        fcntl.lockf(claims, fcntl.LOCK_EX, 1, 1)  # As a slow colleague would: the command cannot finish.
        with subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL) as process:
            while not (folder / "train/shard-0000.labels").exists() and process.poll() is None:
                time.sleep(0.02)
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert kmeans(*flags_of(long_tones, folder))["shards_labelled"] == 2  # One of train's, and dev's.
    assert read_labels(long_tones, folder) == read_labels(long_tones, tmp_path / "whole")


def test_copies_of_the_command_share_the_work(long_tones, folder):
    """As the tasks of a SLURM array do."""
    command = [sys.executable, "-m", "ssl.kmeans", *map(str, flags_of(long_tones, folder)), "--json", "--overwrite"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, env=environment(), **pipes) for _ in range(2)]
    outputs = [process.communicate(timeout=120) for process in processes]
    assert sum(json.loads(out)["shards_labelled"] for out, _ in outputs) == 3
    assert sum(err.count("Fitting") for _, err in outputs) == 1


def test_torchrun_reports_once(long_tones, folder):
    launch = ["--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launch += ["--local-addr", "127.0.0.1"]
    done = run_module("torch.distributed.run", *launch, "-m", "ssl.kmeans", *flags_of(long_tones, folder), "--json")
    assert json.loads(done.stdout)["cuts"] == len(read_labels(long_tones, folder)) == 14


def test_the_fault_of_a_worker_reaches_the_user():
    def refuse(job):
        if job == 0:  # A job that never ends must not hold up the error of a later one.
            signal.pause()
        raise UserError("no such thing", "Mend it")

    with pytest.raises(UserError, match="no such thing"):
        list(parallel_map(refuse, range(6), 2))
    with pytest.raises(UserError, match="a worker was killed by SIGKILL"):
        list(parallel_map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(2), 2))
