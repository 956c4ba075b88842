"""The memory that `ssl.kmeans` takes, on noise whose features are ten times its budget.

python -m scripts.benchmarks.kmeans_memory
"""

import importlib
import math
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from kmeans.command import COMMAND as KMEANS
from kmeans.mfcc import CEPSTRA
from kmeans.settings import KmeansSettings
from manifests.prepare import COMMAND as PREPARE
from manifests.prepare import PrepareSettings
from scripts.benchmarks.processes import in_own_process
from zipssl.audio.rates import FRAME_RATE_HZ, SAMPLE_RATE

BUDGET_MB = 40
CUT_S = 15


def measure() -> dict[str, list[float]]:
    """The growth of the peak resident memory after the imports, as a share of the budget."""
    with tempfile.TemporaryDirectory() as name:
        _prepare(Path(name))
        return {"kmeans_budget_share": [in_own_process(_growth_mb, Path(name), start="forkserver") / BUDGET_MB]}


def _prepare(folder: Path) -> None:
    for split in ("train", "dev"):
        (folder / split).mkdir()
        noise = np.random.default_rng(0).normal(0, 0.1, CUT_S * SAMPLE_RATE)
        soundfile.write(folder / split / f"{split}.wav", noise, SAMPLE_RATE)
    cut_bytes = CUT_S * FRAME_RATE_HZ * CEPSTRA.width * 4
    for index in range(math.ceil(10 * BUDGET_MB * 1e6 / cut_bytes)):
        (folder / f"train/{index}.wav").hardlink_to(folder / "train/train.wav")
    PREPARE.run(PrepareSettings(source=(folder / "train",), dev=(folder / "dev",), manifest_dir=folder))


def _growth_mb(manifest_dir: Path) -> float:
    for module in ("faiss", "kmeans.steps"):
        importlib.import_module(module)
    before_mb = _peak_mb()
    KMEANS.run(KmeansSettings(manifest_dir=manifest_dir, memory_budget_mb=BUDGET_MB, num_workers=1))
    return _peak_mb() - before_mb


def _peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


if __name__ == "__main__":
    print(f"peak growth over a budget of {BUDGET_MB} MB: {measure()['kmeans_budget_share'][0]:.2f}")
