"""Features of any kind behind one interface, streamed over the cuts of a corpus."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmeans.cepstra import Frames
from kmeans.recipe import Source
from zipssl.audio.rates import FBANK_WINDOW_SAMPLES, FRAME_HOP_SAMPLES, SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.data.corpus import Corpus
from zipssl.data.read_ahead import read_ahead
from zipssl.errors import AudioError

Waveform = NDArray[np.float32]
Compute = Callable[[Sequence[Waveform]], list[Frames]]

# Longer cuts go in pieces, which bounds the memory of attention and fits Whisper's 30 s window.
MAX_PIECE_SAMPLES = 29 * SAMPLE_RATE


@dataclass(frozen=True)
class Extractor:
    source: Source
    rate_hz: int
    width: int
    compute: Compute
    batch_samples: int = 0  # padded audio for one call of `compute`, which always gets at least one piece
    on_gpu: bool = False
    # From centres to a `compute` that gives each frame's nearest one in place of the frame, or NaN if it is not finite.
    search_on_device: Callable[[Frames], Compute] | None = None


class _Piece(NamedTuple):
    row: int
    max_frames: int


def why_unusable(corpus: Corpus, row: int) -> str | None:
    """Why the cut cannot give one frame."""
    if corpus.num_samples[row] < FBANK_WINDOW_SAMPLES:
        return f"cut {corpus.cut_id(row)}: it lasts under {1000 * FBANK_WINDOW_SAMPLES // SAMPLE_RATE} ms"
    try:
        corpus.load_audio(row)
    except AudioError as error:
        return f"cut {corpus.cut_id(row)}: {error.cause.rstrip('.')}"
    return None


def map_frames(
    extractor: Extractor, corpus: Corpus, rows: Iterable[int], reduce: Callable[[Frames], NDArray[Any]]
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each usable row, in order, with `reduce` of its frames. Only one batch of features is alive at a time."""

    def reduced_pieces() -> Iterator[tuple[int, NDArray[Any]]]:
        for batch in batches(_pieces(corpus, rows, extractor), extractor.batch_samples / SAMPLE_RATE):
            for (piece, _), frames in zip(batch, extractor.compute([samples for _, samples in batch]), strict=True):
                if not np.isfinite(frames).all():
                    raise AudioError(
                        f"{extractor.source} gives NaN or infinite features for cut {corpus.cut_id(piece.row)}",
                        "Check the teacher's weights and the scale of the audio",
                    )
                yield piece.row, reduce(frames[: piece.max_frames])

    for row, group in groupby(reduced_pieces(), key=lambda item: item[0]):
        yield row, np.concatenate([part for _, part in group])


def _pieces(corpus: Corpus, rows: Iterable[int], extractor: Extractor) -> Iterator[tuple[_Piece, Waveform]]:
    rate_hz, long_enough = extractor.rate_hz, (row for row in rows if corpus.num_samples[row] >= FBANK_WINDOW_SAMPLES)
    for row, load in read_ahead(corpus, long_enough, 2 * extractor.batch_samples if extractor.on_gpu else 0):
        try:
            samples = load()
        except AudioError:
            continue
        count = -(-len(samples) // MAX_PIECE_SAMPLES)
        starts = [len(samples) * index // count // FRAME_HOP_SAMPLES * FRAME_HOP_SAMPLES for index in range(count)]
        for start, end in zip(starts, [*starts[1:], len(samples) + FBANK_WINDOW_SAMPLES], strict=True):
            # One window more lets every kind of features reach the piece's last frame.
            yield _Piece(row, (end - start) * rate_hz // SAMPLE_RATE), samples[start : end + FBANK_WINDOW_SAMPLES]
