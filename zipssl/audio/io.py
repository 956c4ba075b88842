"""Read audio of any format, rate and channel count as 16 kHz mono."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import soundfile
import soxr

from zipssl.audio.ffmpeg import decode_to_wav
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.errors import AudioError

# Decoders and manifests disagree about a file's length by up to a few codec frames. More than this is damage.
LENGTH_TOLERANCE_S = 0.06
_BLOCK_SAMPLES = 1 << 18
# An MP3 frame borrows bits from earlier ones, so decoding has to start before the first sample wanted.
_MP3_RUN_UP_SAMPLES = 16 * 1152
# Programs that write WAV to a pipe cannot know its size, and declare about 2 or 4 GiB.
_UNKNOWN_WAV_BYTES = 0x7FFF0000
_UNKNOWN_NUM_SAMPLES = 1 << 62
_REPLACE = "Replace the file, or prepare the corpus again without it."


class AudioInfo(NamedTuple):
    """A file's own rate, its length at that rate, and its channel count."""

    sample_rate: int
    num_samples: int
    num_channels: int

    @property
    def duration_s(self) -> float:
        return self.num_samples / self.sample_rate


class NotFiniteError(AudioError):
    """The samples hold NaN or infinity."""


class _Sound(soundfile.SoundFile):
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, which restarts lossy decoders and leaves a click.
        return False


def to_samples(seconds: float, sample_rate: int = SAMPLE_RATE) -> int:
    """The nearest whole number of samples, halves rounded up as lhotse does."""
    return int(seconds * sample_rate + 0.500001)


def probe_audio(path: Path | str) -> AudioInfo:
    """Describe a file, from its header where that can be trusted."""
    with _open(path) as sound:
        sizes = re.search(r"^data : (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
        if sizes and int(sizes[2]) + 1024 < int(sizes[1]) < _UNKNOWN_WAV_BYTES:
            raise AudioError(f"{path} is cut short: it has {sizes[2]} of its {sizes[1]} bytes of audio.", _REPLACE)
        num_samples = sound.frames
        if sound.format == "MP3" or num_samples >= _UNKNOWN_NUM_SAMPLES:  # An MP3 header gives only an estimate.
            num_samples = sum(len(block) for block in _native_blocks(sound, None))
        return AudioInfo(sound.samplerate, num_samples, sound.channels)


def read_audio(
    path: Path | str,
    start_s: float = 0.0,
    duration_s: float | None = None,
    channel: int | None = None,
    *,
    keep_int16: bool = False,
) -> np.ndarray:
    """Float32 samples at 16 kHz: one channel, or the mean of all. A duration gives exactly that many samples.

    With `keep_int16`, 16-bit audio that needs no mixing or resampling stays int16, and so takes half the room.
    """
    blocks = list(stream_audio(path, start_s, duration_s, channel, keep_int16=keep_int16))
    samples = blocks[0] if len(blocks) == 1 else np.concatenate(blocks or [np.zeros(0, np.float32)])
    if duration_s is None:
        return samples
    missing = to_samples(duration_s) - len(samples)
    return np.pad(samples, (0, missing)) if missing > 0 else samples[: to_samples(duration_s)]


def stream_audio(
    path: Path | str,
    start_s: float = 0.0,
    duration_s: float | None = None,
    channel: int | None = None,
    *,
    keep_int16: bool = False,
) -> Iterator[np.ndarray]:
    """The audio of `read_audio` in consecutive blocks, so that a recording of any length fits in memory."""
    with _open(path) as sound:
        rate = sound.samplerate
        if channel is not None and not 0 <= channel < sound.channels:
            raise AudioError(f"{path} has no channel {channel}: it has {sound.channels}.", "Count channels from 0.")
        start = to_samples(start_s, rate)
        if not 0 <= start <= sound.frames:
            raise AudioError(f"{path} lasts {sound.frames / rate:.2f} s, so nothing is at {start_s:.2f} s.", _REPLACE)
        if start:
            run_up = min(start, _MP3_RUN_UP_SAMPLES) if sound.format == "MP3" else 0
            sound.seek(start - run_up)
            sound.read(run_up, dtype="float32")
        wanted = None if duration_s is None else to_samples(duration_s, rate)
        resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1) if rate != SAMPLE_RATE else None
        found = 0
        is_mixed = channel is None and sound.channels > 1
        is_int16 = keep_int16 and sound.subtype == "PCM_16" and not (is_mixed or resampler)
        for block in _native_blocks(sound, wanted, "int16" if is_int16 else "float32"):
            found += len(block)
            mono = block.mean(axis=1) if is_mixed else block[:, channel or 0]
            if not (is_int16 or np.isfinite(mono).all()):
                raise NotFiniteError(f"{path} holds samples that are NaN or infinite.", _REPLACE)
            mono = np.ascontiguousarray(mono)
            yield resampler.resample_chunk(mono) if resampler else mono
        if wanted is not None and wanted - found > LENGTH_TOLERANCE_S * rate:
            ends_s, needed_s = (start + found) / rate, (start + wanted) / rate
            raise AudioError(f"{path} is cut short: it ends at {ends_s:.2f} s, before {needed_s:.2f} s.", _REPLACE)
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def resample(samples: np.ndarray, from_hz: float, to_hz: float) -> np.ndarray:
    """Change the rate without delay: output sample k lies at time k / to_hz."""
    samples = np.asarray(samples, np.float32)
    return samples if from_hz == to_hz else soxr.resample(samples, from_hz, to_hz)


def is_portable(path: Path | str) -> bool:
    """Whether lhotse can read the file with no outside program: it wants sph2pipe for SPHERE, and we ffmpeg for AAC."""
    try:
        with _Sound(os.fsencode(path)) as sound:
            return sound.format != "NIST" and not str(path).endswith(".sph")
    except (soundfile.SoundFileError, TypeError):
        return False


def convert_to_flac(source: Path | str, target: Path) -> None:
    """Copy audio into a 16-bit FLAC file, keeping its rate and channels."""
    with (
        _open(source) as sound,
        soundfile.SoundFile(target, "w", sound.samplerate, sound.channels, "PCM_16", format="FLAC") as flac,
    ):
        for block in _native_blocks(sound, None):
            flac.write(np.rint(block * 32768).clip(-32768, 32767).astype(np.int16))


@contextmanager
def _open(path: Path | str) -> Iterator[_Sound]:
    if not os.path.isfile(path):
        raise AudioError(f"The audio file {path} does not exist.", "Restore it, or prepare the corpus again.")
    with ExitStack() as stack:
        try:
            try:
                sound = _Sound(os.fsencode(path))
            except (soundfile.SoundFileError, TypeError):  # TypeError: soundfile takes *.raw as headerless.
                decoded = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "decoded.wav"
                decode_to_wav(Path(path), decoded)
                sound = _Sound(decoded)
            yield stack.enter_context(sound)
        except soundfile.SoundFileError as error:
            raise AudioError(f"{path} is damaged ({str(error).rstrip('.')}).", _REPLACE) from error


def _native_blocks(
    sound: _Sound, limit: int | None, dtype: Literal["float32", "int16"] = "float32"
) -> Iterator[np.ndarray]:
    """Blocks of shape (samples, channels) from the present position, `limit` samples at most."""
    left = sound.frames if limit is None else limit
    while left > 0 and len(block := sound.read(min(left, _BLOCK_SAMPLES), dtype=dtype, always_2d=True)):
        left -= len(block)
        yield block
