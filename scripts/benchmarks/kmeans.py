"""Fitting the default codebook, beside fairseq's scikit-learn settings.

python -m scripts.benchmarks.kmeans [CORPUS]

Ours is the whole fit step, which also learns the projection. fairseq's side is handed the projected points, so that
both inertias are measured in one space.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from kmeans.clustering import nearest_centres, project
from kmeans.codebook import Codebook
from kmeans.config import FitConfig
from kmeans.dump import FeatureSample
from kmeans.features import Frames
from kmeans.settings import KmeansSettings
from kmeans.steps import dump
from manifests.prepare import COMMAND as PREPARE
from manifests.prepare import PrepareSettings
from zipssl.messages import say

ROOT = Path(__file__).resolve().parents[2]
SYNTHETIC_SPEECH = ROOT / "zipssl/tools/demo_corpus/train.tsv"
MAX_INERTIA_RATIO = 1.01
FAIRSEQ_SETTINGS = {
    "init": "k-means++",
    "n_init": 20,
    "batch_size": 10_000,
    "max_iter": 100,
    "tol": 0.0,
    "max_no_improvement": 100,
    "reassignment_ratio": 0.0,
    "compute_labels": False,
}


def measure(repeats: int = 3, source: Path | None = None) -> dict[str, list[float]]:
    """fairseq's processor time over ours, on one thread, for each of `repeats` seeds."""
    say(f"fitting on {source or 'the synthetic demo corpus; see --corpus'}")
    sample = _draw(source or SYNTHETIC_SPEECH)
    context, ratios = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as theirs:
        for seed in range(repeats):
            our_s, codebook = ours.submit(_fit_ours, sample, seed).result()
            assert codebook.projection is not None
            points = project(sample.frames, codebook.projection)
            their_s, centres = theirs.submit(_fit_theirs, points, seed).result()
            inertia_ratio = _inertia(points, codebook.centres) / _inertia(points, centres)
            say(f"{len(points):,} frames: {our_s:.2f} s against {their_s:.1f} s, at {inertia_ratio:.4f} of the inertia")
            if inertia_ratio > MAX_INERTIA_RATIO:
                raise RuntimeError("Our codebook is over 1% worse than fairseq's, so the times are not comparable.")
            ratios.append(their_s / our_s)
    return {"kmeans": ratios}


def _draw(source: Path) -> FeatureSample:
    with tempfile.TemporaryDirectory() as name:
        PREPARE.run(PrepareSettings(source=(source,), manifest_dir=Path(name)))
        return dump(KmeansSettings(manifest_dir=Path(name)))


def _fit_ours(sample: FeatureSample, seed: int) -> tuple[float, Codebook]:
    fitting = FitConfig(sample.sampling, seed=seed)
    Codebook.fit(FeatureSample(sample.sampling, sample.rate_hz, sample.frames[:1000]), fitting)  # Loads the libraries.
    with threadpool_limits(1):
        started = time.process_time()
        codebook = Codebook.fit(sample, fitting)
        return time.process_time() - started, codebook


def _fit_theirs(points: Frames, seed: int) -> tuple[float, Frames]:
    from sklearn.cluster import MiniBatchKMeans

    MiniBatchKMeans(2, n_init=1).fit(points[:1000])
    with threadpool_limits(1):
        started = time.process_time()
        fitted = MiniBatchKMeans(FitConfig.num_clusters, random_state=seed, **FAIRSEQ_SETTINGS).fit(points)
        return time.process_time() - started, fitted.cluster_centers_


def _inertia(points: Frames, centres: Frames) -> float:
    return float(np.square(points - centres[nearest_centres(points, centres)]).sum(dtype=np.float64))


if __name__ == "__main__":
    speeds = measure(source=Path(sys.argv[1]) if sys.argv[1:] else None)["kmeans"]
    print(f"kmeans: {statistics.median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})")
