"""One interface for every kind of features, and their extraction over the cuts of a corpus."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from kmeans.config import FeatureConfig
from zipssl.audio.rates import FBANK_WINDOW_SAMPLES, FRAME_HOP_SAMPLES, SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.data.corpus import Corpus
from zipssl.data.read_ahead import read_ahead
from zipssl.errors import AudioError

Waveform = NDArray[np.float32]
Frames = NDArray[np.float32]  # (frames, width)
BatchFunction = Callable[[Sequence[Waveform]], list[Frames]]

# Longer cuts are split into chunks, which bounds the memory of attention and fits Whisper's 30 s window.
MAX_CHUNK_SAMPLES = 29 * SAMPLE_RATE


@dataclass(frozen=True)
class FeatureExtractor:
    config: FeatureConfig
    rate_hz: int
    width: int
    compute: BatchFunction
    batch_samples: int = 0  # padded audio for one call of `compute`, which always gets at least one chunk
    overlap_samples: int = FBANK_WINDOW_SAMPLES  # audio after a chunk that its last frame may need
    # Only on a GPU. Given the centres, it returns a `compute` that gives each frame's label, or NaN if not finite.
    label_on_gpu: Callable[[Frames], BatchFunction] | None = None


def why_unusable(corpus: Corpus, row: int) -> str | None:
    """Why the cut gives no frames, or None if it gives some."""
    if corpus.num_samples[row] < FBANK_WINDOW_SAMPLES:
        return f"cut {corpus.cut_id(row)}: it lasts under {1000 * FBANK_WINDOW_SAMPLES // SAMPLE_RATE} ms"
    try:
        corpus.load_audio(row)
    except AudioError as error:
        return f"cut {corpus.cut_id(row)}: {error.cause.rstrip('.')}"
    return None


def map_frames(
    extractor: FeatureExtractor, corpus: Corpus, rows: Iterable[int], function: Callable[[Frames], np.ndarray]
) -> Iterator[tuple[int, np.ndarray]]:
    """Each usable row, in order, with `function` of its frames. Only one batch of features is in memory at a time."""

    def mapped_chunks() -> Iterator[tuple[int, np.ndarray]]:
        for batch in batches(_chunks(extractor, corpus, rows), extractor.batch_samples / SAMPLE_RATE):
            keys, waveforms = zip(*batch, strict=True)
            for (row, max_frames), frames in zip(keys, extractor.compute(waveforms), strict=True):
                if not np.isfinite(frames).all():
                    raise AudioError(
                        f"{extractor.config} gives NaN or infinite features for cut {corpus.cut_id(row)}",
                        "Check the teacher's weights and the scale of the audio",
                    )
                yield row, function(frames[:max_frames])

    for row, group in groupby(mapped_chunks(), key=lambda item: item[0]):
        yield row, np.concatenate([part for _, part in group])


def _chunks(
    extractor: FeatureExtractor, corpus: Corpus, rows: Iterable[int]
) -> Iterator[tuple[tuple[int, int], Waveform]]:
    """((row, frames to keep), audio) for chunks of about equal length that start on a frame boundary."""
    hop, overlap = SAMPLE_RATE // extractor.rate_hz, extractor.overlap_samples
    step = math.lcm(hop, FRAME_HOP_SAMPLES)
    long_enough = (row for row in rows if corpus.num_samples[row] >= FBANK_WINDOW_SAMPLES)
    for row, load in read_ahead(corpus, long_enough, 2 * extractor.batch_samples if extractor.label_on_gpu else 0):
        try:
            samples = load()
        except AudioError:
            continue
        count = math.ceil(len(samples) / MAX_CHUNK_SAMPLES)
        starts = [len(samples) * index // count // step * step for index in range(count)]
        for start, end in zip(starts, [*starts[1:], len(samples) + max(overlap, hop)], strict=True):
            yield (row, (end - start) // hop), samples[start : end + overlap]
