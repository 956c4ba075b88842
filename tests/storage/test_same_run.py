"""One corpus as loose files, as Shar and in a bucket trains to the same bits, whatever befalls the run."""

import shutil
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from lhotse import CutSet, load_manifest

from scripts.benchmarks.servers import ACCESS_KEY, SECRET_KEY, free_ports, relay, s3_environment, upload
from tests.manifests.corpora import run_prepare, write
from tests.storage.kit import write_shar
from tests.train.kit import Job, make_corpus, train

FLAGS = "--num-updates 50 --batch-duration 5 --save-every-n 8 --on-the-fly-feats 1"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, s3_port):
    """It has short clips, which are joined by speaker."""
    folder = tmp_path_factory.mktemp("stores")
    labels = make_corpus(folder, audio_format="flac") / "labels"
    for split in ("train", "dev"):
        rows = (f"{path},{path.parent.name},{path.with_suffix('.txt')}\n" for path in folder.glob(f"{split}/*/*.flac"))
        write(folder / f"{split}.csv", "path,speaker,text\n" + "".join(rows))
    run_prepare(folder / "loose", folder / "train.csv", "--dev", folder / "dev.csv")
    for split in ("train", "dev"):
        cuts = list(load_manifest(folder / f"loose/cuts_{split}.jsonl.gz"))
        write_shar(CutSet.from_cuts(cuts[::-1]), folder / "archives" / split, shard_size=7)
    upload(folder / "archives", "s3://tunes", s3_port)
    run_prepare(folder / "shar", folder / "archives")
    run_prepare(folder / "bucket", "s3://tunes")
    for name in ("loose", "shar", "bucket"):
        shutil.copytree(labels, folder / name / "labels")
    return SimpleNamespace(**{name: folder / name for name in ("loose", "shar", "bucket")})


@pytest.fixture(scope="module")
def expected(corpus, tmp_path_factory):
    return train("pretrain", corpus.loose, tmp_path_factory.mktemp("runs") / "loose", FLAGS)


def assert_same(job, expected):
    assert torch.equal(job.weights(), expected.weights())
    assert [line["loss"] for line in job.metrics] == [line["loss"] for line in expected.metrics]
    assert len(job.metrics) == 50 and not (job.folder / "skipped-cuts.tsv").exists()


def test_a_killed_run_goes_on_from_another_storage(corpus, expected, s3_port, tmp_path):
    run, bucket = tmp_path / "run", {"environment": [s3_environment(s3_port)]}
    train("pretrain", corpus.shar, run, FLAGS, -signal.SIGKILL, signal_at=(20, signal.SIGKILL))
    assert "--allow-hosts s3://tunes" in train("pretrain", corpus.bucket, run, FLAGS, 2, **bucket).stderr
    flags = f"{FLAGS} --allow-hosts tunes"
    train("pretrain", corpus.bucket, run, flags, -signal.SIGKILL, signal_at=(36, signal.SIGKILL), **bucket)
    assert_same(train("pretrain", corpus.shar, run, f"{FLAGS} --num-workers 1"), expected)
    written = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    assert ACCESS_KEY.encode() not in written and SECRET_KEY.encode() not in written


@pytest.mark.parametrize("stage", ["pretrain", "finetune", "first_note"])
def test_a_mix_and_its_noise_are_the_same_from_any_storage(stage, corpus, s3_port, tmp_path):
    def weights(name, main, other):
        flags = f"--num-updates 6 --batch-duration 8 --corpus other={other}"
        flags += f" --noise-cuts {other}/cuts_dev.jsonl.gz" * (stage != "first_note")
        flags += " --overlap-prob 0.4 --noise-prob 0.4" * (stage == "pretrain")
        flags += " --allow-hosts s3://tunes --num-workers 1" * (other == corpus.bucket)
        return train(stage, main, tmp_path / name, flags, environment=[s3_environment(s3_port)]).weights()

    copy = shutil.copytree(corpus.loose, tmp_path / "copy")
    assert torch.equal(weights("stored", corpus.shar, corpus.bucket), weights("loose", corpus.loose, copy))


def test_a_run_waits_out_an_outage_of_20_s(corpus, expected, s3_port, tmp_path):
    (port,), go_on = free_ports(1), tmp_path / "go"
    faults = {"environment": [s3_environment(port)], "pause_at": (10, go_on)}
    with relay(port, s3_port):
        job = Job("pretrain", corpus.bucket, tmp_path / "run", f"{FLAGS} --allow-hosts tunes --num-workers 1", **faults)
        job.wait_for_update(9)
    go_on.touch()
    time.sleep(20)
    assert len(job.metrics) < 20
    with relay(port, s3_port):
        assert_same(job.wait(), expected)


@pytest.mark.parametrize("ranks", ["", "--world-size 2"])
def test_a_run_saves_and_stops_if_the_server_stays_down(ranks, corpus, expected, s3_port, tmp_path):
    (port,), go_on, flags = free_ports(1), tmp_path / "go", f"{FLAGS} {ranks} --allow-hosts tunes --storage-timeout 10"
    with relay(port, s3_port):
        job = Job(
            "pretrain", corpus.bucket, tmp_path / "run", flags, environment=[s3_environment(port)], pause_at=(12, go_on)
        )
        job.wait_for_update(11)
    go_on.touch()
    assert "s3://tunes has not served" in job.wait(2).stderr and "saved at update 11" in job.stderr
    assert (job.folder / "checkpoints/update-000000011.pt").exists() and not (job.folder / "skipped-cuts.tsv").exists()
    if not ranks:
        assert_same(
            train("pretrain", corpus.bucket, job.folder, flags, environment=[s3_environment(s3_port)]), expected
        )
