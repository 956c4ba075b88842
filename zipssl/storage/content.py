"""The bytes that an address names."""

import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from zipssl.errors import AudioError, MissingAudioError
from zipssl.storage import remote
from zipssl.storage.address import Member, as_member, is_local_file, split_container, without_place
from zipssl.storage.parquet import read_row
from zipssl.storage.ranges import DeferringFile, RangeFile, known_size_of, read_range
from zipssl.storage.tar import HEADER_BYTES, describes
from zipssl.urls import is_url

_AT_ONCE_BYTES = 1 << 21  # A minute of WAV. Of a larger recording, only the blocks that a cut needs are read.
_LENGTH_BYTES = 4  # before each of parquet's values
_large_urls: set[str] = set()
_MAX_REMEMBERED = 1 << 16


@contextmanager
def open_content(address: str) -> Iterator[io.BytesIO | DeferringFile]:
    """For a URL or a member of an archive. Raises AudioError if it alone is lost, and StorageError if its host is."""
    with _reporting(address), _open(address, scans=False) as file:
        if isinstance(file, io.BytesIO):
            yield file
            return
        try:
            yield (deferring := DeferringFile(file))
        finally:
            if deferring.error:
                raise deferring.error


def copy_content(address: str, target: IO[bytes]) -> None:
    """Of any address."""
    with _reporting(address):
        source = open(address, "rb") if is_local_file(address) else _open(address, scans=True)  # noqa: SIM115
    with source:
        while True:
            with _reporting(address):  # but not an error in writing
                block = source.read(_AT_ONCE_BYTES)
            if not block:
                return
            target.write(block)


def read_content(address: str) -> bytes:
    copy_content(address, whole := io.BytesIO())
    return whole.getvalue()


def stamp_of(address: str) -> int:
    """Changes with the file, and is 0 if that is missing. The object at a URL is taken never to change."""
    container, _ = split_container(address)
    if is_url(container):
        return 1
    try:
        status = os.stat(container)
    except OSError:
        return 0
    return zlib.crc32(f"{status.st_size} {status.st_mtime_ns}".encode()) | 1


@contextmanager
def _reporting(address: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        container, _ = split_container(address)
        if isinstance(error, FileNotFoundError):
            raise MissingAudioError.of(container) from None
        raise AudioError(f"{container} cannot be read ({error.strerror or error}).", "Check its permissions.") from None


def _open(address: str, scans: bool) -> io.BytesIO | RangeFile:
    return _open_member(member, scans) if (member := as_member(address)) else _open_url(address, scans)


def _open_url(url: str, scans: bool) -> io.BytesIO | RangeFile:
    """Most objects are small, and asking for the size first would double the requests."""
    if url not in _large_urls:
        if len(head := remote.fetch(url, 0, _AT_ONCE_BYTES)) != _AT_ONCE_BYTES:
            return io.BytesIO(head)
        if len(_large_urls) < _MAX_REMEMBERED:
            _large_urls.add(url)
    return RangeFile(url, 0, known_size_of(url), scans)


def _open_member(member: Member, scans: bool) -> io.BytesIO | RangeFile:
    if member.kind == "row":
        if (value := read_row(member)) is None:
            raise _changed(member)
        return io.BytesIO(value)
    # What stands before the bytes is read with them. It shows whether the archive is still the one that was indexed.
    (start, size), lead = member.where, HEADER_BYTES if member.kind == "tar" else _LENGTH_BYTES
    wanted = size if size <= _AT_ONCE_BYTES else 0
    data = read_range(member.container, max(start - lead, 0), start + wanted)
    is_same = describes(data[:lead], member) if member.kind == "tar" else int.from_bytes(data[:lead], "little") == size
    if not is_same or len(data) < lead + wanted:
        raise _changed(member)
    return io.BytesIO(data[lead:]) if wanted == size else RangeFile(member.container, start, size, scans)


def _changed(member: Member) -> AudioError:
    cause = f"{without_place(str(member))} is not where it was: the archive has changed, or is cut short."
    return AudioError(cause, "Restore it, or prepare the corpus again.")
