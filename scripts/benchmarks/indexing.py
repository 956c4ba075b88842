"""The processor time and peak memory of preparing ten times as many Shar shards, as ratios. Linux only."""

import io
import tempfile
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import soundfile

from manifests.preparing import packing
from manifests.preparing.steps import prepare
from manifests.settings import PrepareSettings
from scripts.benchmarks.processes import in_own_process, memory_mb
from zipssl.audio.io import AudioInfo
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.cut import Cut

_SIZES, _SHARD_CUTS, _TURNS = (100, 1000), 20, 3


def measure() -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as name:
        folders = [_write_shards(Path(name) / str(size), size) for size in _SIZES]
        turns = [[in_own_process(_prepare, folder) for folder in folders] for _ in range(_TURNS)]
    return {
        "indexing_time": [large_s / small_s for (small_s, _), (large_s, _) in turns],
        "indexing_memory": [large_mb / small_mb for (_, small_mb), (_, large_mb) in turns],
        "indexing_cuts_per_s": [_SIZES[1] * _SHARD_CUTS / large_s for _, (large_s, _) in turns],
    }


def _write_shards(folder: Path, num_shards: int) -> Path:
    """Of quiet noise, which takes little room. Each shard has a speaker."""
    rng = np.random.default_rng(0)
    with patch.object(packing, "SHARD_CUTS", _SHARD_CUTS), closing(packing.SharWriter(folder, folder)) as writer:
        for number in range(num_shards * _SHARD_CUTS):
            info, file = AudioInfo(SAMPLE_RATE, int(rng.integers(4000, 8000)), 1), io.BytesIO()
            soundfile.write(file, rng.integers(-8, 8, info.num_samples, np.int16), SAMPLE_RATE, format="FLAC")
            cut = Cut(
                f"c{number}", f"c{number}.flac", 0.0, info.duration_s, speaker=f"s{number // _SHARD_CUTS}", info=info
            )
            writer.add(cut, packing.Packed(file.getvalue(), "flac", info), False)
    return folder


def _prepare(folder: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        began_s = time.process_time()
        prepare(PrepareSettings(source=(folder,), manifest_dir=Path(out)))
        return time.process_time() - began_s, memory_mb("VmHWM")
