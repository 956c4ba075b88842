"""The dump step: a bounded, seeded sample of frames from the whole corpus."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kmeans.arrays import DamagedFile, load_arrays, save_arrays
from kmeans.cepstra import Frames
from kmeans.extractor import Extractor, map_frames, why_unusable
from kmeans.recipe import Sampling
from kmeans.workers import gather
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.errors import UserError
from zipssl.messages import progress

SAMPLE_NAME = "sample.npz"
# Of the budget: what the audio and features of one piece and the libraries' blocks take, whatever the sample's size.
_WORKING_BYTES = 24 * 10**6
_COPIES_IN_FITTING = 3  # the sample, its projection, and the library's own
# Neighbouring frames say much the same, so a large corpus gives a tenth of the frames of ten times as many cuts.
_MAX_THINNING = 10
_CUTS_PER_JOB = 32


@dataclass(frozen=True)
class Sample:
    sampling: Sampling
    rate_hz: int
    frames: Frames

    def save(self, folder: Path) -> None:
        header = {"sampling": asdict(self.sampling), "rate_hz": self.rate_hz}
        save_arrays(folder / SAMPLE_NAME, header, {"frames": self.frames})

    @classmethod
    def load(cls, folder: Path) -> "Sample | None":
        return load_arrays(
            folder / SAMPLE_NAME,
            lambda header, arrays: cls(Sampling.from_dict(header["sampling"]), header["rate_hz"], arrays["frames"]),
        )

    @classmethod
    def load_matching(cls, folder: Path, sampling: Sampling) -> "Sample | None":
        """The stored sample, if it is whole and is the one wanted. Any other can be made again."""
        try:
            stored = load_arrays(folder / SAMPLE_NAME, lambda header, _: Sampling.from_dict(header["sampling"]))
            return cls.load(folder) if stored == sampling else None
        except DamagedFile:
            return None


def frames_within_budget(budget_mb: int, width: int) -> int:
    return (budget_mb * 10**6 - _WORKING_BYTES) // (_COPIES_IN_FITTING * width * np.float32().itemsize)


def count_frames(corpus: Corpus, rate_hz: int) -> int:
    """To within a frame or two a cut."""
    return int(corpus.num_samples.sum(dtype=np.int64)) * rate_hz // SAMPLE_RATE


def draw_sample(corpus: Corpus, extractor: Extractor, sampling: Sampling, num_workers: int) -> Sample:
    """Every frame of the corpus is about equally likely. The result does not depend on `num_workers`."""
    rows = _draw_rows(corpus, extractor.rate_hz, sampling)
    lengths = -(-corpus.num_samples[rows] * extractor.rate_hz // SAMPLE_RATE)
    share = min(1.0, sampling.max_frames / max(1, lengths.sum()))
    # Each cut has its own stretch of the sample, so jobs may finish in any order.
    ends = (np.cumsum(lengths) * share).astype(np.int64)
    starts = np.concatenate([[0], ends[:-1]])
    jobs = np.array_split(np.arange(len(rows)), -(-len(rows) // _CUTS_PER_JOB))
    num_workers = min(num_workers, len(jobs))

    def work(worker: int) -> Iterator[tuple[int, Frames]]:
        for job in jobs[worker::num_workers]:
            random = np.random.default_rng([sampling.seed, job[0]])
            for row, kept in map_frames(extractor, corpus, rows[job], partial(_thin, share=share, random=random)):
                index = np.searchsorted(rows, row)
                yield int(starts[index]), kept[: ends[index] - starts[index]]

    frames = np.empty((ends[-1], extractor.width), dtype=np.float32)
    is_filled = np.zeros(len(frames), dtype=bool)
    for start, kept in progress(gather(work, num_workers), "Dumping features", len(rows)):
        frames[start : start + len(kept)] = kept
        is_filled[start : start + len(kept)] = True
    if not is_filled.any() and (reason := why_unusable(corpus, rows[-1])):
        raise UserError(
            f"none of the {len(rows)} train cuts that were drawn can be used ({reason})",
            "`python -m manifests.check` lists every fault",
        )
    return Sample(sampling, extractor.rate_hz, frames[is_filled])


def _draw_rows(corpus: Corpus, rate_hz: int, sampling: Sampling) -> NDArray[np.int64]:
    """In the corpus's order, which is by length, so that batches have little padding."""
    total = max(1, count_frames(corpus, rate_hz))
    # Reading at most a tenth of the corpus twice keeps the dump cheap beside the labelling.
    frames_read = np.clip(total // _MAX_THINNING, sampling.max_frames, _MAX_THINNING * sampling.max_frames)
    count = min(len(corpus), math.ceil(len(corpus) * (frames_read / total)))
    return np.sort(np.random.default_rng(sampling.seed).choice(len(corpus), count, replace=False))


def _thin(frames: Frames, share: float, random: np.random.Generator) -> Frames:
    return frames[random.permutation(len(frames))[: math.ceil(len(frames) * share)]]
