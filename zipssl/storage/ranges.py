"""Ranges of bytes of a file or a URL, and a seekable file made of them."""

import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

from zipssl.storage import remote
from zipssl.urls import is_url

_SEEK_BLOCK_BYTES, _SCAN_BLOCK_BYTES = 1 << 18, 1 << 22
_BLOCKS_AHEAD, _BLOCKS_KEPT = 4, 24


def read_range(container: str, start: int, stop: int) -> bytes:
    """Every byte of audio that is not in a local file of its own comes through here."""
    if is_url(container):
        return remote.fetch(container, start, stop)[: stop - start]
    descriptor = os.open(container, os.O_RDONLY)
    try:
        return os.pread(descriptor, stop - start, start)
    finally:
        os.close(descriptor)


def size_of(container: str) -> int:
    return remote.size_of(container) if is_url(container) else os.path.getsize(container)


known_size_of = lru_cache(1 << 14)(size_of)


class RangeFile(io.RawIOBase):
    """`size` bytes from `start` of the container, read in blocks as they are needed, or ahead for a scan."""

    def __init__(self, container: str, start: int, size: int, scans: bool = False) -> None:
        self._container, self._start, self.size, self._position = container, start, size, 0
        self._block_bytes = _SCAN_BLOCK_BYTES if scans else _SEEK_BLOCK_BYTES
        self._pool = ThreadPoolExecutor(_BLOCKS_AHEAD) if scans and is_url(container) else None
        self._blocks: dict[int, Future[bytes] | bytes] = {}

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks.clear()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence] + offset)
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read_at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def read_at(self, start: int, count: int) -> bytes:
        stop, size = min(start + count, self.size), self._block_bytes
        numbers = range(start // size, -(-stop // size)) if start < stop else ()
        return b"".join(self._block(n)[max(start - n * size, 0) : stop - n * size] for n in numbers)

    def _block(self, number: int) -> bytes:
        for each in range(number, number + 1 + _BLOCKS_AHEAD * bool(self._pool)):
            start, stop = each * self._block_bytes, min((each + 1) * self._block_bytes, self.size)
            if each not in self._blocks and start < stop:
                span = self._container, self._start + start, self._start + stop
                self._blocks[each] = self._pool.submit(read_range, *span) if self._pool else read_range(*span)
        block = self._blocks[number] = self._blocks.pop(number)
        while len(self._blocks) > _BLOCKS_KEPT:
            del self._blocks[next(iter(self._blocks))]
        return block.result() if isinstance(block, Future) else block


class DeferringFile(io.RawIOBase):
    """For a C library, which would take an exception in a read for the end of the file. `error` keeps it."""

    def __init__(self, file: RangeFile) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell  # type: ignore[method-assign]
        self.error: BaseException | None = None

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            return 0 if self.error else self._file.readinto(buffer)
        except BaseException as error:
            self.error = error
            return 0


def open_for_scan(container: str) -> RangeFile:
    return RangeFile(container, 0, size_of(container), scans=True)
