"""The members of a tar file, and where their bytes lie."""

import os
import tarfile
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import IO, cast

from zipssl.errors import UserError
from zipssl.storage.address import Member
from zipssl.storage.ranges import RangeFile

HEADER_BYTES = tarfile.BLOCKSIZE
_NAME_BYTES = 100  # A longer name, or one that is not ASCII, stands in a header of its own.


def damaged(container: str, reason: object) -> UserError:
    return UserError(f"{container} is damaged or cut short ({reason}).", "Copy it again, or remove it.")


def is_header(block: bytes) -> bool:
    return block[257:262] == b"ustar"


def scan_tar(
    file: RangeFile | IO[bytes], container: str, on_passed_over: Callable[[str], None] | None = None
) -> Iterator[Member]:
    """Each regular file of an uncompressed tar, or of several that were joined by `cat`.

    `on_passed_over` gets the name of each link and sparse file, which have no run of bytes of their own.
    """
    yield from _scan_one(file, container, on_passed_over)
    while block := file.read(HEADER_BYTES):
        if is_header(block):
            file.seek(-len(block), os.SEEK_CUR)
            yield from _scan_one(file, container, on_passed_over)


def _scan_one(
    file: RangeFile | IO[bytes], container: str, on_passed_over: Callable[[str], None] | None
) -> Iterator[Member]:
    try:
        with tarfile.open(fileobj=cast(IO[bytes], file), mode="r:") as archive:
            for info in archive:
                if info.isreg() and not info.issparse():
                    yield Member(container, "tar", (info.offset_data, info.size), info.name)
                elif on_passed_over and not info.isdir():
                    on_passed_over(info.name)
            # tarfile takes a broken header, or a missing end, for the end.
            file.seek(archive.offset)
            if file.read(HEADER_BYTES) != bytes(HEADER_BYTES):
                raise damaged(container, f"no header is at byte {archive.offset:,}")
    except tarfile.TarError as error:
        raise damaged(container, error) from None


def describes(header: bytes, member: Member) -> bool:
    """Whether the header before the member's bytes is still its own."""
    try:
        info = tarfile.TarInfo.frombuf(header, "ascii", "replace")
    except tarfile.TarError:
        return False
    is_comparable = member.name.isascii() and len(member.name) <= _NAME_BYTES
    return info.size == member.where[1] and (not is_comparable or info.name == member.name)


def find_in_tar(path: str) -> Member | None:
    """The member that lhotse's `shard.tar/name` stands for."""
    stem, mark, name = path.partition(".tar/")
    if not (mark and os.path.isfile(container := stem + ".tar")):
        return None
    return _members(container, os.stat(container).st_mtime_ns).get(name)


@lru_cache(16)
def _members(container: str, _modified_ns: int) -> dict[str, Member]:
    with open(container, "rb") as file:
        return {member.name: member for member in scan_tar(file, container)}
