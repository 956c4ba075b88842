"""The dump step: a seeded sample of feature frames from the whole corpus, within a memory budget."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kmeans.config import DumpConfig
from kmeans.features import FeatureExtractor, Frames, map_frames, why_unusable
from kmeans.workers import parallel_map
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.errors import UserError
from zipssl.messages import progress

SAMPLE_NAME = "sample.npz"
_FIXED_BYTES = 24 * 10**6  # one chunk's audio and features, and the libraries' buffers
_SAMPLE_COPIES = 3  # during the fit: the sample, its projection, and the library's own copy
# Neighbouring frames are alike, so from a large corpus we keep a tenth of the frames of ten times as many cuts.
_MAX_THINNING = 10
_CUTS_PER_JOB = 32


@dataclass(frozen=True)
class SampleHeader:
    sampling: DumpConfig
    rate_hz: int


@dataclass(frozen=True)
class FeatureSample(SampleHeader):
    frames: Frames


def limit_frames(max_frames: int, corpus: Corpus, extractor: FeatureExtractor, budget_mb: int) -> int:
    """`max_frames`, capped by the size of the corpus and by the memory budget."""
    affordable = (budget_mb * 10**6 - _FIXED_BYTES) // (_SAMPLE_COPIES * extractor.width * np.float32().itemsize)
    return min(max_frames, _count_frames(corpus, extractor.rate_hz) + len(corpus), affordable)


def draw_sample(corpus: Corpus, extractor: FeatureExtractor, config: DumpConfig, num_workers: int) -> FeatureSample:
    """Every frame of the corpus is about equally likely. The result does not depend on `num_workers`."""
    rows = _draw_rows(corpus, extractor.rate_hz, config)
    lengths = -(-corpus.num_samples[rows] * extractor.rate_hz // SAMPLE_RATE)
    share = min(1.0, config.max_frames / max(1, lengths.sum()))
    quotas = np.diff((np.cumsum(lengths) * share).astype(np.int64), prepend=0)  # frames from each cut

    def sample_cuts(indices: NDArray[np.intp]) -> list[Frames]:
        rng = np.random.default_rng([config.seed, indices[0]])

        def thin(frames: Frames) -> Frames:
            return frames[rng.permutation(len(frames))[: math.ceil(len(frames) * share)]]

        thinned = map_frames(extractor, corpus, rows[indices], thin)
        return [frames[: quotas[np.searchsorted(rows, row)]].astype(np.float32) for row, frames in thinned]

    jobs = np.array_split(np.arange(len(rows)), math.ceil(len(rows) / _CUTS_PER_JOB))
    results = dict(progress(parallel_map(sample_cuts, jobs, num_workers), "Dumping features", len(jobs)))
    parts = [frames for index in sorted(results) for frames in results[index]]
    if not parts:
        raise UserError(
            f"none of the sampled train cuts can be used ({why_unusable(corpus, rows[-1])})",
            "`python -m manifests.check` lists every fault",
        )
    return FeatureSample(config, extractor.rate_hz, np.concatenate(parts))


def _count_frames(corpus: Corpus, rate_hz: int) -> int:
    """Accurate to a frame or two for each cut."""
    return int(corpus.num_samples.sum(dtype=np.int64)) * rate_hz // SAMPLE_RATE


def _draw_rows(corpus: Corpus, rate_hz: int, config: DumpConfig) -> NDArray[np.int64]:
    """Sorted, and so in order of length, which leaves batches little padding."""
    total = max(1, _count_frames(corpus, rate_hz))
    # Labelling reads these cuts again, so read at most a tenth of the corpus unless the sample needs more.
    frames_read = np.clip(total // _MAX_THINNING, config.max_frames, _MAX_THINNING * config.max_frames)
    count = min(len(corpus), math.ceil(len(corpus) * (frames_read / total)))
    return np.sort(np.random.default_rng(config.seed).choice(len(corpus), count, replace=False))
