"""Our loader's speed over that of lhotse's own, on the same Shar shards and the same core."""

import tempfile
from pathlib import Path

import lhotse
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper
from lhotse.dataset.collation import collate_audio
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from scripts.benchmarks import shards
from scripts.benchmarks.processes import in_own_process
from zipssl.audio.rates import SAMPLE_RATE

_BUFFERED_CUTS, _BUCKET_EDGES_S = 400, [10.0, 14.0]


def measure(source: Path | None = None) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = shards.write_shards(source, Path(name))
        manifest_dir = shards.prepare_with_labels(folder, Path(name) / "manifests")
        turns = [
            (
                in_own_process(shards.our_speed, manifest_dir).per_core_s,
                in_own_process(_lhotses_speed, folder / "train").per_core_s,
            )
            for _ in range(shards.TURNS)
        ]
    return {"shar": [ours / theirs for ours, theirs in turns], "shar_audio_s": [ours for ours, _ in turns]}


class _Samples(Dataset):
    def __getitem__(self, cuts: lhotse.CutSet) -> tuple[Tensor, Tensor]:
        return collate_audio(cuts)


def _lhotses_speed(folder: Path) -> shards.Speed:
    """The sampler runs in the worker, as Shar needs. It gives only samples, with no labels or masks."""
    shards.use_one_core()
    cuts = lhotse.CutSet.from_shar(in_dir=folder, shuffle_shards=True).repeat()
    sampler = DynamicBucketingSampler(
        cuts, max_duration=shards.BATCH_S, shuffle=True, duration_bins=_BUCKET_EDGES_S, buffer_size=_BUFFERED_CUTS
    )
    batches = DataLoader(
        IterableDatasetWrapper(_Samples(), sampler), None, num_workers=1, multiprocessing_context="fork"
    )
    return shards.speed_of(int(lengths.sum()) / SAMPLE_RATE for _, lengths in batches)
