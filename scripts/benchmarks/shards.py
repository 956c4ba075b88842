"""Shar shards that lhotse wrote, and the speed at which a loader gets through them. Linux only."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from multiprocessing import active_children
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from scripts.benchmarks.loader_core import write_clips
from scripts.benchmarks.random_labels import write_random_labels
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.loader import Loader
from zipssl.data.microbatches import MicroBatch
from zipssl.data.sampler import SamplerState
from zipssl.pretrain.command import COMMAND
from zipssl.pretrain.task import PretrainTask
from zipssl.processes import tune_for_training
from zipssl.storage.settings import StorageSettings, using_storage
from zipssl.tools.demo import CORPUS
from zipssl.tools.stages import run_stage

TURNS, BATCH_S = 3, 600.0
_WARM_UP, _BATCHES = 15, 30  # each thread must first fault its own heap in
_COPIES, _SHARD_CUTS = 4, 48


class Speed(NamedTuple):
    """In seconds of audio."""

    per_s: float
    per_core_s: float  # of the process and its workers


def write_shards(source: Path | None, folder: Path) -> Path:
    """Returns a folder that holds `train` and `dev`. `source` is a folder of audio; by default the demo's."""
    from lhotse import CutSet, Recording

    write_clips(source or CORPUS, folder)
    for split, copies in (("train", _COPIES), ("dev", 1)):
        cuts = [Recording.from_file(path).to_cut() for path in sorted((folder / split).iterdir())]
        (shards := folder / "shards" / split).mkdir(parents=True)
        repeated = CutSet.from_cuts(cut.with_id(f"{cut.id}-{copy}") for copy in range(copies) for cut in cuts)
        repeated.to_shar(shards, fields={"recording": "flac"}, shard_size=_SHARD_CUTS)
    return folder / "shards"


def prepare_with_labels(shards: Path | str, manifest_dir: Path) -> Path:
    run_stage("prepare", [shards, "--manifest-dir", manifest_dir])
    for split in ("train", "dev"):
        write_random_labels(manifest_dir, split, np.random.default_rng(0))
    return manifest_dir


def use_one_core() -> None:
    """For this process and the workers that it will start. The last core, as servers take the others."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    tune_for_training()
    threadpool_limits(1)


def our_speed(manifest_dir: Path, hosts: tuple[str, ...] = ()) -> Speed:
    """Of `ssl.pretrain --num-workers 1` on a GPU, which gets samples, labels and masks."""
    use_one_core()
    flags = ["--manifest-dir", str(manifest_dir), "--model", "base", "--device", "cuda", "--on-the-fly-feats", "1"]
    with using_storage(StorageSettings(allow_hosts=hosts)):
        datasets = PretrainTask(COMMAND.parse(flags, "ssl.pretrain")[0], None).datasets
        sampler = datasets["train"].sampler(0, BATCH_S, num_updates=10 * (_WARM_UP + _BATCHES))

        def planned() -> Iterator[tuple[None, list[MicroBatch]]]:
            position = SamplerState()
            while True:
                update = sampler.plan(position)
                position = update.after
                yield None, [MicroBatch((0,), update.sampled)]

        def loaded(loader: Loader) -> Iterator[float]:
            for _, ((part, load),) in loader.prefetch("train", planned()):
                if (batch := load()).skipped or loader.failure:
                    raise loader.failure or RuntimeError(f"cuts were skipped: {batch.skipped}")
                yield int(part.sampled.lengths.sum()) / SAMPLE_RATE

        with closing(Loader(datasets, 1)) as loader:
            return speed_of(loaded(loader))


def speed_of(batches_s: Iterator[float]) -> Speed:
    """`batches_s` loads a batch for each step, and gives its seconds of audio."""
    sum(islice(batches_s, _WARM_UP))
    began_s, used_s = time.perf_counter(), _processor_s()
    audio_s = sum(islice(batches_s, _BATCHES))
    return Speed(audio_s / (time.perf_counter() - began_s), audio_s / (_processor_s() - used_s))


def _processor_s() -> float:
    stats = (Path(f"/proc/{child.pid}/stat").read_text().rpartition(")")[2].split() for child in active_children())
    return time.process_time() + sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")
