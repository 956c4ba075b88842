"""Preparing, indexing, starting and planning on synthetic corpora of growing size. Linux only.

    python -m scripts.benchmarks.scale --cuts 1000000,10000000

The cuts last 1 to 3 s, 100 to a recording, and every recording is a link to one file of noise. Each step runs in a
new process, and times are that process's CPU time. Ten million cuts need about 7 GB of disk while the run lasts.
"""

import gzip
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict
from unittest.mock import patch

import numpy as np
import soundfile

from manifests import prepare
from scripts.benchmarks.processes import in_own_process, memory_mb
from zipssl.audio.io import AudioInfo
from zipssl.audio.rates import FRAME_HOP_SAMPLES, FRAME_RATE_HZ, SAMPLE_RATE
from zipssl.command import Command
from zipssl.config import option
from zipssl.data import corpus as corpus_module
from zipssl.data.corpus import Corpus
from zipssl.data.cut import Cut
from zipssl.data.labels.header import LabelHeader
from zipssl.data.labels.shard import write_shard_file
from zipssl.data.lhotse_format import encode_cut
from zipssl.messages import say
from zipssl.paths import SPLITS, labels_in

CUTS_PER_RECORDING = 100
RECORDINGS_PER_SPEAKER = 10
LONGEST_CUT_S = 3
NUM_CLASSES = 500
WORLD_SIZE = 64
PLANNED_UPDATES = 200
# Each rank has k2SSL's 600 s, so an update is eight times the published one.
TRAINING_FLAGS = ["--model", "base", "--max-duration", "600", "--accum-grad", "1", "--num-epochs", "10"]


@dataclass(frozen=True)
class ScaleSettings:
    """Measure how time and memory grow with the number of cuts."""

    cuts: tuple[int, ...] = option((100_000, 300_000), "the sizes to try, smallest first", at_least=10_000)
    work_dir: Path | None = option(None, "a disk with room (default: the temporary folder)")


class ScaleResult(TypedDict):
    sizes: dict[int, dict[str, float]]  # the figures, by the number of cuts
    private_bytes_per_added_cut: NotRequired[float]


def run(settings: ScaleSettings) -> ScaleResult:
    sizes = {}
    for num_cuts in settings.cuts:
        with tempfile.TemporaryDirectory(dir=settings.work_dir) as name:
            folder = Path(name)
            in_own_process(_write_corpus, folder, num_cuts)
            figures = in_own_process(_prepare, folder)
            in_own_process(_write_labels, folder)
            first = in_own_process(_start, folder, False)
            figures |= {"first_start_s": first["start_s"], "first_start_peak_mb": first["peak_mb"]}
            figures |= in_own_process(_start, folder, True)
        sizes[num_cuts] = figures
        say(f"{num_cuts:,} cuts: {figures}")
    result = ScaleResult(sizes=sizes)
    if added := settings.cuts[-1] - settings.cuts[0]:
        small, large = sizes[settings.cuts[0]], sizes[settings.cuts[-1]]
        result["private_bytes_per_added_cut"] = (large["private_mb"] - small["private_mb"]) * 1e6 / added
    return result


def describe(result: ScaleResult) -> str:
    sizes = result["sizes"]
    lines = [f"{'cuts':28}" + "".join(f"{num_cuts:14,}" for num_cuts in sizes)]
    for name in next(iter(sizes.values())):
        lines.append(f"{name:28}" + "".join(f"{figures[name]:14,.2f}" for figures in sizes.values()))
    return "\n".join([*lines, *(f"{name} {value:.2f}" for name, value in result.items() if name != "sizes")])


def _write_corpus(folder: Path, num_cuts: int) -> None:
    rng = np.random.default_rng(0)
    info = AudioInfo(SAMPLE_RATE, CUTS_PER_RECORDING * LONGEST_CUT_S * SAMPLE_RATE, 1)
    soundfile.write(folder / "noise.wav", rng.normal(0, 0.1, info.num_samples), SAMPLE_RATE)
    with gzip.open(folder / "source.jsonl.gz", "wb", compresslevel=1) as file:
        for recording in range(num_cuts // CUTS_PER_RECORDING):
            speaker = f"speaker{recording // RECORDINGS_PER_SPEAKER}"
            audio = folder / "audio" / speaker / f"recording{recording}.wav"
            audio.parent.mkdir(parents=True, exist_ok=True)
            audio.symlink_to(folder / "noise.wav")
            durations_s = (rng.integers(100, 100 * LONGEST_CUT_S, CUTS_PER_RECORDING) / 100).tolist()
            path, stem = str(audio), audio.stem
            cuts = (
                Cut(f"{stem}-{index}", path, index * LONGEST_CUT_S, duration_s, None, None, speaker, info)
                for index, duration_s in enumerate(durations_s)
            )
            file.write(b"".join(map(encode_cut, cuts)))


def _prepare(folder: Path) -> dict[str, float]:
    build_index, index_s = corpus_module.build_index, []

    def timed_index(*arguments: Path) -> None:
        began = time.process_time()
        build_index(*arguments)
        index_s.append(time.process_time() - began)

    with patch.object(corpus_module, "build_index", timed_index):
        prepare.run(prepare.PrepareSettings(source=(folder / "source.jsonl.gz",), manifest_dir=folder / "manifests"))
    return {
        "prepare_s": time.process_time() - sum(index_s),
        "index_s": sum(index_s),
        "prepare_and_index_peak_mb": memory_mb("VmHWM"),
        "cuts_and_index_disk_mb": sum(path.stat().st_size for path in (folder / "manifests").rglob("*")) / 1e6,
    }


def _write_labels(folder: Path) -> None:
    labels = np.random.default_rng(0).integers(NUM_CLASSES, size=LONGEST_CUT_S * FRAME_RATE_HZ)
    for split in SPLITS:
        corpus = Corpus.of_split(folder / "manifests", split)
        header = LabelHeader.plan(
            labels_in(folder / "manifests") / split,
            corpus,
            rate_hz=FRAME_RATE_HZ,
            num_classes=NUM_CLASSES,
            codebook_hash="synthetic",
        )
        header.save()
        for shard in range(header.num_shards):
            rows = np.asarray(header.rows(shard))
            lengths = (corpus.num_samples[rows] // FRAME_HOP_SAMPLES).tolist()
            cuts = zip(corpus.id_hashes[rows].tolist(), (labels[:length] for length in lengths), strict=True)
            write_shard_file(header.shard_path(shard), cuts, NUM_CLASSES, header.identity(shard))


def _start(folder: Path, resume: bool) -> dict[str, float]:
    """What a rank does from its launch until it holds its model and its first micro-batch; then more planning."""
    from zipssl.data.sampler import SamplerState
    from zipssl.pretrain.command import COMMAND as PRETRAIN
    from zipssl.pretrain.task import PretrainTask
    from zipssl.train.checkpointing import ExpDir
    from zipssl.train.plan import make_plan
    from zipssl.train.setup import set_up

    imports_s = time.process_time()
    settings, _ = PRETRAIN.parse(["--manifest-dir", str(folder / "manifests"), *TRAINING_FLAGS], "ssl.pretrain")
    training = set_up(settings, PretrainTask, ExpDir(folder / "exp", "pretrain"), WORLD_SIZE)
    if resume:  # The position is all that a checkpoint says about the data.
        training.progress.position = SamplerState(
            1000, epoch=7, offset=training.task.datasets["train"].count(7) * 9 // 10
        )
    make_plan(training, "cpu", 1)
    sampler = training.sampler()
    update = sampler.plan(training.progress.position)
    training.task.datasets["train"].load(training.batcher.for_rank(update.sampled, rank=0)[0].sampled)
    figures = {"start_s": time.process_time(), "of_which_imports_s": imports_s}

    times_ms = []
    for _ in range(PLANNED_UPDATES if resume else 1):
        began = time.process_time()
        update = sampler.plan(update.after if not sampler.is_finished(update.after) else SamplerState())
        training.batcher.for_rank(update.sampled, rank=0)
        times_ms.append((time.process_time() - began) * 1000)
    figures |= {"plan_mean_ms": float(np.mean(times_ms)), "plan_worst_ms": max(times_ms)}
    return figures | {"private_mb": memory_mb("RssAnon"), "peak_mb": memory_mb("VmHWM")}


COMMAND = Command(ScaleSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
