"""Pause detection by energy, to cut long recordings for `prepare` and for decoding."""

from collections.abc import Iterable, Iterator

import numpy as np

from zipssl.audio.rates import FRAME_HOP_SAMPLES, FRAME_RATE_HZ

Span = tuple[int, np.ndarray]  # a start sample, and the samples from there

_MARGIN_FRAMES = 10  # kept on both sides of speech, for soft onsets and endings
_SILENCE_FRAMES = FRAME_RATE_HZ
_PAUSE_FRAMES = 11  # running speech is cut in the middle of its quietest stretch of this length
_ALWAYS_SILENT_DB = -70.0
_LOUDEST_ROOM_TONE_DB = -45.0

_SHORT_HOP_SAMPLES = FRAME_HOP_SAMPLES // 2  # boundaries between words need finer frames
_GAP_HOPS = 9  # longer than the closure of a stop consonant
_DIP_DB, _DIP_SMOOTHING, _DIP_SPACING_HOPS = 10.0, np.hanning(13), 20


def split_at_pauses(blocks: Iterable[np.ndarray], max_duration_s: float) -> Iterator[Span]:
    """Pieces of at most `max_duration_s` that together hold all the sound in consecutive 16 kHz blocks.

    A silence of a second ends a piece and is dropped. Longer speech is cut where it is quietest.
    Pieces start on frame boundaries, and do not depend on the sizes of the blocks.
    """
    max_frames = max(2 * _MARGIN_FRAMES, int(max_duration_s * FRAME_RATE_HZ))
    window_samples = (max_frames + _SILENCE_FRAMES) * FRAME_HOP_SAMPLES
    remaining = iter(blocks)
    buffer, position = np.zeros(0, np.float32), 0
    while True:
        parts, size = [buffer], len(buffer)
        while size < window_samples and (block := next(remaining, None)) is not None:
            parts.append(block)
            size += len(block)
        if size == 0:
            return
        buffer = np.concatenate(parts) if len(parts) > 1 else buffer
        num_frames, keep = _next_stretch(_frame_power(buffer[:window_samples]), max_frames)
        stretch, buffer = np.split(buffer, [num_frames * FRAME_HOP_SAMPLES])
        if keep:
            yield position, stretch
        position += len(stretch)


def split_at_gaps(samples: np.ndarray) -> Iterator[Span]:
    """The sound between even brief silences, such as those between words, with no margin."""
    sounding = _sounding_frames(_frame_power(samples, _SHORT_HOP_SAMPLES), below_speech_db=20)
    for run in np.split(sounding, 1 + np.flatnonzero(np.diff(sounding) > _GAP_HOPS)) if len(sounding) else ():
        start = int(run[0]) * _SHORT_HOP_SAMPLES
        yield start, samples[start : (run[-1] + 1) * _SHORT_HOP_SAMPLES]


def split_at_dips(samples: np.ndarray) -> Iterator[Span]:
    """Cut speech that has no silence at every clear dip in its loudness."""
    from scipy.signal import find_peaks  # it takes most of a second to import

    level_db = 10 * np.log10(_frame_power(samples, _SHORT_HOP_SAMPLES))
    smoothed_db = np.convolve(level_db, _DIP_SMOOTHING / _DIP_SMOOTHING.sum(), "same")
    dips = find_peaks(-smoothed_db, prominence=_DIP_DB, distance=_DIP_SPACING_HOPS)[0] * _SHORT_HOP_SAMPLES
    return zip([0, *dips.tolist()], np.split(samples, dips), strict=True)


def _frame_power(samples: np.ndarray, hop_samples: int = FRAME_HOP_SAMPLES) -> np.ndarray:
    whole_frames = np.pad(samples, (0, -len(samples) % hop_samples), mode="edge")
    return whole_frames.reshape(-1, hop_samples).var(axis=1) + 1e-12


def _sounding_frames(power: np.ndarray, below_speech_db: float = 15) -> np.ndarray:
    """The frames that stand out from the window's own noise, so that the recording's gain hardly matters."""
    level_db = 10 * np.log10(power)
    noise_db, speech_db = np.percentile(level_db, [5, 95])
    above_noise_db = min(noise_db + 6, max(speech_db - below_speech_db, _LOUDEST_ROOM_TONE_DB))
    return np.flatnonzero(level_db > max(_ALWAYS_SILENT_DB, speech_db - 45, above_noise_db))


def _next_stretch(power: np.ndarray, max_frames: int) -> tuple[int, bool]:
    """How many frames to take from the start of the window, and whether they are speech."""
    sounding = _sounding_frames(power)
    if len(sounding) == 0:
        is_last = len(power) < max_frames + _SILENCE_FRAMES
        return (len(power) if is_last else len(power) - _MARGIN_FRAMES), False
    if sounding[0] > _MARGIN_FRAMES:
        return int(sounding[0]) - _MARGIN_FRAMES, False
    before_silence = sounding[:-1][np.diff(sounding) > _SILENCE_FRAMES]
    last = int(before_silence[0] if len(before_silence) else sounding[-1])
    if last < max_frames:
        return min(last + 1 + _MARGIN_FRAMES, max_frames, len(power)), True
    smoothed = np.convolve(power, np.hanning(_PAUSE_FRAMES + 2), mode="same")
    # Keep both this piece and the rest of the speech from being very short.
    earliest = max_frames // 3
    latest = max_frames if last >= len(power) - _MARGIN_FRAMES else min(max_frames, last - earliest)
    return latest - int(np.argmin(smoothed[earliest : latest + 1][::-1])), True
