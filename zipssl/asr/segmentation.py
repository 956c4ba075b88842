"""Cut long audio into pieces like those that a model was trained on. It makes more errors on anything else."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from zipssl.audio.rates import FBANK_HOP_SAMPLES, SAMPLE_RATE
from zipssl.audio.vad import split_at_pauses

MAX_WHOLE_S = 30.0
_PHRASE_S = 3.0  # A model of shorter examples has heard only words or commands. A lower limit would cut inside them.
_GAP_FRAMES = 9  # Of 10 ms: longer than the closure of a stop.
_ABOVE_FLOOR_DB = 5.0
_BELOW_SPEECH_DB = 20.0
_DIP_DB, _DIP_SMOOTHING, _DIP_SPACING_FRAMES = 10.0, np.hanning(13), 20
_SHORTEST_WORD_S, _LONGEST_WORD_S = 0.14, 1.5
_NOTHING = np.zeros(0, np.float32)


class Place(NamedTuple):
    start_sample: int
    is_last: bool  # Of its recording, which ends where this piece does.


def pieces(
    blocks: Iterable[np.ndarray], typical_duration_s: float | None, has_word_tokens: bool = False
) -> Iterator[tuple[Place, np.ndarray]]:
    """At least one piece from a recording's 16 kHz blocks. Audio of up to 30 s is one piece, exactly as it came."""
    num_samples = 0

    def counted() -> Iterator[np.ndarray]:
        nonlocal num_samples
        for block in blocks:
            num_samples += len(block)
            yield block

    remaining, opening = counted(), [_NOTHING]
    for block in remaining:
        opening.append(block)
        if num_samples > MAX_WHOLE_S * SAMPLE_RATE:
            break
    else:
        yield Place(0, True), np.concatenate(opening)
        return
    for start, samples in _split(
        itertools.chain(opening, remaining), typical_duration_s or MAX_WHOLE_S, has_word_tokens
    ):
        yield Place(start, False), samples
    yield Place(num_samples, True), _NOTHING


def _split(
    blocks: Iterable[np.ndarray], typical_duration_s: float, has_word_tokens: bool
) -> Iterator[tuple[int, np.ndarray]]:
    if typical_duration_s > _PHRASE_S:
        yield from split_at_pauses(blocks, min(typical_duration_s, MAX_WHOLE_S))
        return
    for start, stretch in split_at_pauses(blocks, MAX_WHOLE_S):
        for first, end in _between_gaps(stretch):
            for offset, part in _split_phrase(stretch[first:end], has_word_tokens):
                if not has_word_tokens or _is_long_enough(part):
                    yield start + first + offset, part


def _is_long_enough(samples: np.ndarray) -> bool:
    """A model of whole words would hear one in any click or loose consonant."""
    return len(samples) >= _SHORTEST_WORD_S * SAMPLE_RATE


def _split_phrase(samples: np.ndarray, has_word_tokens: bool) -> Iterable[tuple[int, np.ndarray]]:
    if has_word_tokens and len(samples) > _LONGEST_WORD_S * SAMPLE_RATE:
        # Words run together. A model that spells would lose half a word to a wrong cut; this one seldom does.
        from scipy.signal import find_peaks  # It takes most of a second to import.

        level_db = np.convolve(_level_db(samples), _DIP_SMOOTHING / _DIP_SMOOTHING.sum(), "same")
        dips = find_peaks(-level_db, prominence=_DIP_DB, distance=_DIP_SPACING_FRAMES)[0] * FBANK_HOP_SAMPLES
        return zip([0, *dips.tolist()], np.split(samples, dips), strict=True)
    return split_at_pauses([samples], _PHRASE_S) if len(samples) > _PHRASE_S * SAMPLE_RATE else [(0, samples)]


def _level_db(samples: np.ndarray) -> np.ndarray:
    frames = np.pad(samples, (0, -len(samples) % FBANK_HOP_SAMPLES)).reshape(-1, FBANK_HOP_SAMPLES)
    return 10 * np.log10(frames.var(axis=1) + 1e-12)


def _between_gaps(samples: np.ndarray) -> list[tuple[int, int]]:
    """The spans of sound, with no margin, between even the brief gaps in which only the background is heard."""
    level_db = _level_db(samples)
    floor_db, speech_db = np.percentile(level_db, [5, 95])
    sounding = np.flatnonzero(level_db > min(floor_db + _ABOVE_FLOOR_DB, speech_db - _BELOW_SPEECH_DB))
    runs = np.split(sounding, 1 + np.flatnonzero(np.diff(sounding) > _GAP_FRAMES))
    return [(int(run[0]) * FBANK_HOP_SAMPLES, int(run[-1] + 1) * FBANK_HOP_SAMPLES) for run in runs]
