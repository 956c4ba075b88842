"""Filterbanks kept on disk as they are first computed, and shared by every loader, rank and run.

Each cut has a fixed offset in one sparse file, so writers need no lock. An entry's checksum covers the size and time
of its audio file: a torn write, or audio that has changed, is simply a miss.
"""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import NUM_MEL_BINS

FORMAT_VERSION = 1
_CHECKSUM_BYTES = 4
_FRAME_BYTES = NUM_MEL_BINS * 2


def cache_size_bytes(num_entries: int, num_fbank_frames: int) -> int:
    return num_entries * _CHECKSUM_BYTES + num_fbank_frames * _FRAME_BYTES


class FeatureCache:
    def __init__(self, folder: Path, key: int, num_fbank_frames: NDArray[np.int64]) -> None:
        self.path = folder / f"fbank-{FORMAT_VERSION}-{key:016x}.cache"
        self._offsets = np.concatenate([[0], np.cumsum(_CHECKSUM_BYTES + num_fbank_frames * _FRAME_BYTES)])

    def get(self, entry: int, stamp: int) -> NDArray[np.float16] | None:
        start, stop = self._offsets[entry : entry + 2].tolist()
        try:
            with open(self.path, "rb", buffering=0) as file:
                content = os.pread(file.fileno(), stop - start, start)
        except OSError:
            return None
        data = memoryview(content)[_CHECKSUM_BYTES:]
        if len(content) < stop - start or content[:_CHECKSUM_BYTES] != _checksum(data, stamp):
            return None
        return np.frombuffer(data, np.float16).reshape(-1, NUM_MEL_BINS)

    def put(self, entry: int, stamp: int, fbank: NDArray[np.float16]) -> None:
        data = fbank.tobytes()
        with suppress(OSError):  # a full or read-only disk only costs speed
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.pwrite(descriptor, _checksum(data, stamp) + data, int(self._offsets[entry]))
            finally:
                os.close(descriptor)


def _checksum(data: bytes | memoryview, stamp: int) -> bytes:
    return zlib.crc32(data, stamp).to_bytes(_CHECKSUM_BYTES, "little")
