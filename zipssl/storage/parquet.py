"""One row of a compressed column of a parquet file, which costs the decoding of its whole row group."""

import threading
from functools import lru_cache
from types import ModuleType
from typing import TYPE_CHECKING

from zipssl.errors import StorageError, missing_extra
from zipssl.storage.address import Member
from zipssl.storage.ranges import RangeFile, known_size_of, read_range
from zipssl.urls import is_url

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData

_AT_ONCE = threading.Semaphore(4)  # Each row group that is being decoded takes its size in memory, twice.


def import_parquet() -> ModuleType:
    try:
        import pyarrow.parquet
    except ImportError:
        raise StorageError(*missing_extra("Reading parquet", "data")) from None
    return pyarrow.parquet


def read_row(member: Member) -> bytes | None:
    """None if the file no longer has audio there."""
    parquet, (group, row, column) = import_parquet(), member.where
    from pyarrow import ArrowException

    size = known_size_of(member.container) if is_url(member.container) else known_size_of.__wrapped__(member.container)
    try:
        metadata = _metadata(member.container, size)
        with _AT_ONCE, _ChunkFile(member.container, 0, size) as file:
            reader = parquet.ParquetFile(file, metadata=metadata, pre_buffer=False).reader
            value = reader.read_row_group(group, [column], use_threads=False).column(0)[row].as_py()
    except (ArrowException, IndexError):
        return None
    value = value.get("bytes") if isinstance(value, dict) else value
    return value if isinstance(value, bytes) else None


class _ChunkFile(RangeFile):
    """pyarrow asks for a column of a row group in one call, so that is one request."""

    def read_at(self, start: int, count: int) -> bytes:
        return read_range(self._container, start, min(start + count, self.size))


@lru_cache(1024)
def _metadata(container: str, size: int) -> "FileMetaData":
    with _ChunkFile(container, 0, size) as file:
        return import_parquet().read_metadata(file)
