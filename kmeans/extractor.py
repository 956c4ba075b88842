"""Features of any kind behind one interface, streamed over the cuts of a corpus."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kmeans.cepstra import Frames
from kmeans.recipe import Source
from manifests.corpus import Corpus
from zipcore.batching import batches
from zipcore.errors import AudioError
from zipcore.rates import FBANK_WINDOW_SAMPLES, FRAME_HOP_SAMPLES, SAMPLE_RATE

Waveform = NDArray[np.float32]

# Longer cuts go in pieces, which bounds the memory of attention and fits Whisper's 30 s window.
MAX_PIECE_SAMPLES = 29 * SAMPLE_RATE


@dataclass(frozen=True)
class Extractor:
    source: Source
    rate_hz: int
    width: int
    compute: Callable[[Sequence[Waveform]], list[Frames]]
    batch_samples: int = 0  # padded audio for one call of `compute`, which always gets at least one piece
    on_gpu: bool = False


class _Piece(NamedTuple):
    row: int
    max_frames: int


def load_cut(corpus: Corpus, row: int) -> Waveform:
    """The audio, or AudioError if it cannot give one frame."""
    if corpus.num_samples[row] < FBANK_WINDOW_SAMPLES:
        raise AudioError(f"it lasts under {1000 * FBANK_WINDOW_SAMPLES // SAMPLE_RATE} ms", "Remove it")
    return corpus.load_audio(row)


def why_unusable(corpus: Corpus, row: int) -> str | None:
    try:
        load_cut(corpus, row)
    except AudioError as error:
        return f"cut {corpus.cut_id(row)}: {error.cause.rstrip('.')}"
    return None


def map_frames(
    extractor: Extractor, corpus: Corpus, rows: Iterable[int], reduce: Callable[[Frames], NDArray[Any]]
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each usable row, in order, with `reduce` of its frames. Only one batch of features is alive at a time."""

    def reduced_pieces() -> Iterator[tuple[int, NDArray[Any]]]:
        for batch in batches(_pieces(corpus, rows, extractor.rate_hz), extractor.batch_samples / SAMPLE_RATE):
            for (piece, _), frames in zip(batch, extractor.compute([samples for _, samples in batch]), strict=True):
                if not np.isfinite(frames).all():
                    raise AudioError(
                        f"{extractor.source} gives NaN or infinite features for cut {corpus.cut_id(piece.row)}",
                        "Check the teacher's weights and the scale of the audio",
                    )
                yield piece.row, reduce(frames[: piece.max_frames])

    for row, group in groupby(reduced_pieces(), key=lambda item: item[0]):
        yield row, np.concatenate([part for _, part in group])


def _pieces(corpus: Corpus, rows: Iterable[int], rate_hz: int) -> Iterator[tuple[_Piece, Waveform]]:
    for row in rows:
        try:
            samples = load_cut(corpus, row)
        except AudioError:
            continue
        count = -(-len(samples) // MAX_PIECE_SAMPLES)
        starts = [len(samples) * index // count // FRAME_HOP_SAMPLES * FRAME_HOP_SAMPLES for index in range(count)]
        for start, end in zip(starts, [*starts[1:], len(samples) + FBANK_WINDOW_SAMPLES], strict=True):
            # One window more lets every kind of features reach the piece's last frame.
            yield _Piece(row, (end - start) * rate_hz // SAMPLE_RATE), samples[start : end + FBANK_WINDOW_SAMPLES]
