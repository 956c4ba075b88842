"""One of the recordings that a file holds, shown to the decoder as a file of its own with a true header."""

import io
import os
from collections.abc import Mapping
from typing import NamedTuple


class Part(NamedTuple):
    start: int  # in the file's bytes
    end: int
    num_samples: int | None = None  # where the format has no header to say so
    corrections: Mapping[int, int] = {}  # new values of header bytes, by their place in the file
    padding_bytes: int = 0  # zeros after the end, to raise an estimate of the length


class PartFile(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, part: Part) -> None:
        self._file, self._part, self._position = file, part, part.start
        self._end = part.end + part.padding_bytes

    def tell(self) -> int:
        return self._position - self._part.start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: self._part.start, os.SEEK_CUR: self._position, os.SEEK_END: self._end}
        self._position = max(origins[whence] + offset, self._part.start)
        return self.tell()

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        first, count = self._position, max(min(len(buffer), self._end - self._position), 0)
        stored = os.pread(self._file.fileno(), max(min(count, self._part.end - first), 0), first)
        data = bytearray(stored.ljust(count, b"\0"))
        for place, value in self._part.corrections.items():
            if first <= place < first + count:
                data[place - first] = value
        buffer[:count] = bytes(data)
        self._position += count
        return count
