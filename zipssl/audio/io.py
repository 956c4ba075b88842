"""Read audio of any format, rate and channel count as 16 kHz mono."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from zipssl.audio.decoder import (
    LENGTH_TOLERANCE_S,
    REPLACE,
    Decoder,
    SampleType,
    checked_parts,
    cut_short,
    is_plain,
    open_decoder,
    open_sound,
)
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.errors import AudioError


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


def to_samples(seconds: float, sample_rate: int = SAMPLE_RATE) -> int:
    """The nearest whole number of samples, halves rounded up as lhotse does."""
    return int(seconds * sample_rate + 0.500001)


def probe_audio(path: Path | str, content: bytes | None = None) -> AudioInfo:
    """Describe a file. Its header's length is checked against its content, or else the samples are counted."""
    with open_decoder(path, None, content) as decoder:
        return AudioInfo(decoder.sound.samplerate, decoder.count_samples(), decoder.sound.channels)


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
    return join_blocks(stream_audio(path, start_s, duration_s, channel, keep_int16=keep_int16), duration_s)


def join_blocks(stream: Iterable[np.ndarray], duration_s: float | None) -> np.ndarray:
    blocks = list(stream)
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
    with open_decoder(path, None if duration_s is None else start_s + duration_s) as decoder:
        sound = decoder.sound
        is_one_channel = channel is not None or sound.channels == 1
        is_int16 = keep_int16 and sound.subtype == "PCM_16" and is_one_channel and sound.samplerate == SAMPLE_RATE
        blocks = span_blocks(decoder, start_s, duration_s, channel, "int16" if is_int16 else "float32")
        yield from to_mono_16k(blocks, sound.samplerate, decoder.path)


def span_blocks(
    decoder: Decoder, start_s: float, duration_s: float | None, channel: int | None, dtype: SampleType = "float32"
) -> Iterator[np.ndarray]:
    """Blocks of shape (samples, channels) at the file's own rate: one channel, or all."""
    path, rate, num_channels = decoder.path, decoder.sound.samplerate, decoder.sound.channels
    if channel is not None and not 0 <= channel < num_channels:
        raise AudioError(f"{path} has no channel {channel}: it has {num_channels}.", "Count channels from 0.")
    start, found = to_samples(start_s, rate), 0
    wanted = None if duration_s is None else to_samples(duration_s, rate)
    for block in decoder.blocks(start, wanted, dtype):
        found += len(block)
        yield block if channel is None else block[:, channel : channel + 1]
    if wanted is not None and wanted - found > LENGTH_TOLERANCE_S * rate:
        raise cut_short(path, (start + found) / rate, (start + wanted) / rate)


def to_mono_16k(blocks: Iterable[np.ndarray], rate: int, name: Path | str) -> Iterator[np.ndarray]:
    """The mean of the channels of (samples, channels) blocks, resampled."""
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1) if rate != SAMPLE_RATE else None
    for block in blocks:
        mono = np.ascontiguousarray(block.mean(axis=1) if block.shape[1] > 1 else block[:, 0])
        if not (mono.dtype == np.int16 or np.isfinite(mono).all()):
            raise NotFiniteError(f"{name} holds samples that are NaN or infinite.", REPLACE)
        yield resampler.resample_chunk(mono) if resampler else mono
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def resample(samples: np.ndarray, from_hz: float, to_hz: float) -> np.ndarray:
    """Change the rate without delay: output sample k lies at time k / to_hz."""
    samples = np.asarray(samples, np.float32)
    return samples if from_hz == to_hz else soxr.resample(samples, from_hz, to_hz)


def is_portable(path: Path | str) -> bool:
    """Whether lhotse can read all of the file, with no outside program: it wants sph2pipe for SPHERE."""
    if (sound := open_sound(path)) is None:
        return False
    with sound:
        return sound.format != "NIST" and not str(path).endswith(".sph") and is_plain(checked_parts(path, sound))


def convert_to_flac(source: Path | str, target: Path) -> None:
    """Copy audio into a 16-bit FLAC file, keeping its rate and channels."""
    with open_decoder(source) as decoder:
        sound = decoder.sound
        with soundfile.SoundFile(target, "w", sound.samplerate, sound.channels, "PCM_16", format="FLAC") as flac:
            for block in decoder.blocks():
                flac.write(np.rint(block * 32768).clip(-32768, 32767).astype(np.int16))
