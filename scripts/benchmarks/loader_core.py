"""Seconds of audio that one core loads per second for a GPU: uncached 16-bit FLAC, with the copy to the rank.

python -m scripts.benchmarks.loader_core [FOLDER_OF_AUDIO]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import soundfile
from threadpoolctl import threadpool_limits

from scripts.benchmarks.processes import in_own_process
from scripts.benchmarks.random_labels import write_random_labels
from zipssl.audio.io import read_audio
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.cut import AUDIO_SUFFIXES
from zipssl.data.dataset import Batch, Dataset
from zipssl.data.loader import Loader
from zipssl.data.microbatches import MicroBatch
from zipssl.data.sampler import SampledItems
from zipssl.errors import AudioError, UserError
from zipssl.pretrain.command import COMMAND
from zipssl.pretrain.dataset import PretrainDataset
from zipssl.pretrain.task import PretrainTask
from zipssl.processes import tune_for_training
from zipssl.tools.demo import CORPUS
from zipssl.tools.stages import run_stage

_CLIPS_S = (15.2, 12.9, 14.1, 16.0, 8.3, 14.8, 13.5, 3.6, 15.6, 11.4)  # as LibriSpeech's, which average 12.3
_NUM_CLIPS = 48  # a micro-batch of about 600 s
_TURNS, _WARM_UP, _BATCHES = 3, 12, 12  # each of the rank's threads must first fault its own heap in


def measure(source: Path | None = None) -> dict[str, list[float]]:
    """`source` is a folder of audio; by default the demo's synthetic speech."""
    with tempfile.TemporaryDirectory() as folder:
        manifest_dir = _flac_corpus(source or CORPUS, Path(folder))
        return {"loader_core": [in_own_process(_audio_s_per_core_s, manifest_dir) for _ in range(_TURNS)]}


def _timed_load(dataset: PretrainDataset, sampled: SampledItems) -> Batch:
    batch = Dataset.load(dataset, sampled)
    batch.arrays["worker_s"] = np.array(time.process_time())
    return batch


def _audio_s_per_core_s(manifest_dir: Path) -> float:
    """The processor time is all that the worker and the rank take, once their memory has been faulted in."""
    tune_for_training()
    threadpool_limits(1)
    flags = ["--manifest-dir", str(manifest_dir), "--model", "base", "--device", "cuda", "--on-the-fly-feats", "1"]
    task = PretrainTask(COMMAND.parse(flags, "ssl.pretrain")[0], None)
    dataset = task.datasets["train"]
    sampled, times_s = SampledItems.of(dataset, np.arange(dataset.count(0))), []
    with patch.object(PretrainDataset, "load", _timed_load), closing(Loader(task.datasets, 1)) as loader:
        for _, loaded in loader.prefetch("train", [(None, [MicroBatch((0,), sampled)])] * (_WARM_UP + _BATCHES)):
            times_s.append(float(loaded[0][1]().arrays["worker_s"]) + time.process_time())
    return _BATCHES * int(sampled.lengths.sum()) / SAMPLE_RATE / (times_s[-1] - times_s[-1 - _BATCHES])


def write_clips(source: Path, folder: Path) -> None:
    """As 16-bit FLAC, in `train` and `dev`."""
    clips = list(islice(_clips(source), _NUM_CLIPS + 1))
    if len(clips) < 2:
        raise UserError(f"{source} holds too little audio to time a loader", "Give a folder with 10 minutes of it")
    for index, samples in enumerate(clips):
        path = folder / ("train" if index else "dev") / f"clip{index}.flac"
        path.parent.mkdir(exist_ok=True)
        soundfile.write(path, samples.clip(-1, 1), SAMPLE_RATE, "PCM_16")


def _flac_corpus(source: Path, folder: Path) -> Path:
    write_clips(source, folder)
    manifest_dir = folder / "manifests"
    run_stage("prepare", [folder / "train", "--dev", folder / "dev", "--manifest-dir", manifest_dir])
    for split in ("train", "dev"):
        write_random_labels(manifest_dir, split, np.random.default_rng(0))
    return manifest_dir


def _clips(source: Path) -> Iterator[np.ndarray]:
    """The folder's audio, end to end, in clips of LibriSpeech's lengths."""
    rest, count = np.zeros(0, np.float32), 0
    for path in sorted(path for path in source.rglob("*") if path.suffix.lower() in AUDIO_SUFFIXES):
        try:
            rest = np.concatenate([rest, read_audio(path)])
        except AudioError:
            continue
        while len(rest) >= (size := int(_CLIPS_S[count % len(_CLIPS_S)] * SAMPLE_RATE)):
            yield rest[:size]
            rest, count = rest[size:], count + 1


if __name__ == "__main__":
    for key, values in measure(*map(Path, sys.argv[1:])).items():
        print(f"{key}: {statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})")
