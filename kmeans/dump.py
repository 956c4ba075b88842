"""The dump step: a seeded sample of feature frames from the whole corpus, within a memory budget."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kmeans.config import DumpConfig
from kmeans.features import FeatureExtractor, Frames, map_frames, why_unusable
from kmeans.workers import parallel_map
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.grouping import take
from zipssl.data.shares import Portion, Shared
from zipssl.data.utterances import total_duration_s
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


def limit_frames(max_frames: int, shared: Shared, extractor: FeatureExtractor, budget_mb: int) -> int:
    """`max_frames`, capped by the size of the corpora and by the memory budget."""
    affordable = (budget_mb * 10**6 - _FIXED_BYTES) // (_SAMPLE_COPIES * extractor.width * np.float32().itemsize)
    available = sum(_count_frames(portion, extractor.rate_hz) + len(portion.rows) for portion, _ in shared)
    return min(max_frames, available, affordable)


def draw_sample(shared: Shared, extractor: FeatureExtractor, config: DumpConfig, num_workers: int) -> FeatureSample:
    """Each portion of a mix fills its share; one that is too small for that repeats its frames."""
    if len(shared) == 1:
        return FeatureSample(config, extractor.rate_hz, _draw_frames(shared[0][0], extractor, config, num_workers))
    parts = []
    for portion, share in shared:
        quota = max(1, round(share * config.max_frames))
        frames = _draw_frames(portion, extractor, replace(config, max_frames=quota), num_workers)
        parts.append(np.resize(frames, (quota, extractor.width)))
    return FeatureSample(config, extractor.rate_hz, np.concatenate(parts))


def _draw_frames(portion: Portion, extractor: FeatureExtractor, config: DumpConfig, num_workers: int) -> Frames:
    """Every frame of the portion is about equally likely. The result does not depend on `num_workers`."""
    corpus, rows = portion.corpus, _draw_rows(portion, extractor.rate_hz, config)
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
    return np.concatenate(parts)


def _count_frames(portion: Portion, rate_hz: int) -> int:
    """Accurate to a frame or two for each cut."""
    return round(total_duration_s(portion.corpus, portion.rows) * SAMPLE_RATE) * rate_hz // SAMPLE_RATE


def _draw_rows(portion: Portion, rate_hz: int, config: DumpConfig) -> NDArray[np.int64]:
    """Sorted, and so in order of length, which leaves batches little padding."""
    total, num_rows = max(1, _count_frames(portion, rate_hz)), len(portion.rows)
    # Labelling reads these cuts again, so read at most a tenth of the corpus unless the sample needs more.
    frames_read = np.clip(total // _MAX_THINNING, config.max_frames, _MAX_THINNING * config.max_frames)
    count = min(num_rows, math.ceil(num_rows * (frames_read / total)))
    return take(portion.rows, np.sort(np.random.default_rng(config.seed).choice(num_rows, count, replace=False)))
