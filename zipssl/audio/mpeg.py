"""Count the frames of MPEG audio, such as MP3, whose length only an optional Xing frame states."""

import functools
import itertools
import re
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

from zipssl.audio.part import Part

_MPEG_1 = 3
_RATES_HZ = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_LOW_KBPS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_KBPS = {  # by (is MPEG-1, layer)
    (True, 1): tuple(range(32, 449, 32)),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW_KBPS,
    (False, 3): _LOW_KBPS,
}
_LARGEST_FRAME_BYTES = 2881
_FRAMES_TO_SYNC = 3  # fewer headers in a row occur by chance in other data
_FRAME_OR_ID3_TAG = re.compile(rb"\xff(?=[\xe2-\xff])|ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)


class _FrameHeader(NamedTuple):
    num_bytes: int
    num_samples: int
    stream: tuple[int, int, bool]  # the rate, the layer, and whether it is mono
    xing_offset: int


def mpeg_parts(data: mmap, estimated_samples: int) -> list[Part]:
    """`estimated_samples` is the decoder's length of the file. It decodes no further than that."""
    runs = [run for run in _runs(data) if run.num_frames >= _FRAMES_TO_SYNC]
    # No frames are found at a free bit rate. That is constant, so the estimate holds.
    if not runs or (len(runs) == 1 and runs[0].declared_frames):
        return [Part(0, len(data))]
    if len(runs) == 1 and estimated_samples >= (runs[0].num_frames - 1) * runs[0].header.num_samples:
        return [Part(0, len(data), min(estimated_samples, runs[0].num_frames * runs[0].header.num_samples))]
    return [run.as_part() for run in runs]


class _Run:
    """Frames that the decoder reads in one go: as many as a Xing frame declares, or else all of one stream."""

    def __init__(self, start: int, header: _FrameHeader, declared_frames: int | None) -> None:
        self.start, self.end, self.header, self.declared_frames = start, start, header, declared_frames
        self.num_frames = 0 if declared_frames is None else -1  # a Xing frame holds no audio

    def as_part(self) -> Part:
        if self.declared_frames:
            return Part(self.start, self.end)
        padding_bytes = self.num_frames * _LARGEST_FRAME_BYTES
        return Part(self.start, self.end, self.num_frames * self.header.num_samples, padding_bytes=padding_bytes)


def _runs(data: mmap) -> list[_Run]:
    runs: list[_Run] = []
    for start, header in _frames(data):
        run, declared = runs[-1] if runs else None, _declared_frames(data, start + header.xing_offset)
        is_finished = run and run.declared_frames and (declared is not None or run.num_frames == run.declared_frames)
        if run is None or is_finished or header.stream != run.header.stream:
            runs.append(run := _Run(start, header, declared))
        run.end, run.num_frames = start + header.num_bytes, run.num_frames + 1
    return runs


def _declared_frames(data: mmap, place: int) -> int | None:
    """None unless a Xing frame's fields are here; 0 if they give no count."""
    if data[place : place + 4] not in (b"Xing", b"Info"):
        return None
    return int.from_bytes(data[place + 8 : place + 12]) * (int.from_bytes(data[place + 4 : place + 8]) & 1)


def _frames(data: mmap) -> Iterator[tuple[int, _FrameHeader]]:
    """Each whole frame with its place. Tags and other data between frames are passed over."""
    position = 0
    while found := _FRAME_OR_ID3_TAG.search(data, position):
        if tag_size := found[1]:
            position = found.end() + functools.reduce(lambda size, byte: size << 7 | byte, tag_size)
            continue
        frames = _consecutive_frames(data, found.start())
        first = list(itertools.islice(frames, _FRAMES_TO_SYNC))
        position = found.start() + 1
        if len(first) == _FRAMES_TO_SYNC and len({header.stream for _, header in first}) == 1:
            for start, header in itertools.chain(first, frames):
                yield start, header
            # Unless a tag follows, the last frame may be incomplete, with the next file starting inside it.
            end = start + header.num_bytes
            position = end if data[end : end + 3] in (b"TAG", b"ID3", b"APE") else start + 1


def _consecutive_frames(data: mmap, position: int) -> Iterator[tuple[int, _FrameHeader]]:
    while (header := _parse(data[position : position + 4])) and position + header.num_bytes <= len(data):
        yield position, header
        position += header.num_bytes


@functools.lru_cache(1024)
def _parse(header: bytes) -> _FrameHeader | None:
    bits = int.from_bytes(header)
    version, layer, bit_rate, rate = bits >> 19 & 3, 4 - (bits >> 17 & 3), bits >> 12 & 15, bits >> 10 & 3
    if bits >> 21 != 0x7FF or version not in _RATES_HZ or layer == 4 or bit_rate in (0, 15) or rate == 3:
        return None
    is_mpeg_1, is_padded, is_mono = version == _MPEG_1, bits >> 9 & 1, bits >> 6 & 3 == 3
    num_samples, slot_bytes = (384, 4) if layer == 1 else (1152 if layer == 2 or is_mpeg_1 else 576, 1)
    rate_hz, bytes_per_s = _RATES_HZ[version][rate], 125 * _KBPS[is_mpeg_1, layer][bit_rate - 1]
    num_bytes = (num_samples * bytes_per_s // (rate_hz * slot_bytes) + is_padded) * slot_bytes
    side_info_bytes = (17 if is_mono else 32) if is_mpeg_1 else (9 if is_mono else 17)
    return _FrameHeader(num_bytes, num_samples, (rate_hz, layer, is_mono), 4 + side_info_bytes)
