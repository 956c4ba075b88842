"""An address names a recording: a path, a URL, or a member of the archive at either.

A member reads `CONTAINER#KIND=WHERE/NAME`. It ends in the member's name, so it has a stem and a suffix as a file has.

    shard.tar#tar=1024+5000/a.flac          5,000 bytes from byte 1,024
    data.parquet#plain=1024+5000/a.flac     the same, for a value that parquet stores uncompressed
    data.parquet#row=3+17+0/a.flac          row 17 of row group 3, in column 0
"""

import re
from typing import NamedTuple

from zipssl.urls import is_url

_MEMBER = re.compile(r"(.+?)#(?:(tar|plain)=(\d{1,18}\+\d{1,18})|(row)=(\d{1,9}\+\d{1,9}\+\d{1,9}))/(.*)", re.DOTALL)


class Member(NamedTuple):
    container: str
    kind: str
    where: tuple[int, ...]
    name: str

    def __str__(self) -> str:
        return f"{self.container}#{self.kind}={'+'.join(map(str, self.where))}/{self.name}"


def as_member(address: str) -> Member | None:
    if "#" not in address or not (match := _MEMBER.fullmatch(address)):
        return None
    return Member(match[1], match[2] or match[4], tuple(map(int, (match[3] or match[5]).split("+"))), match[6])


def split_container(address: str) -> tuple[str, str]:
    """The file or URL that holds the bytes, and the rest of the address."""
    container = member.container if (member := as_member(address)) else address
    return container, address[len(container) :]


def is_local_file(address: str) -> bool:
    return not (is_url(address) or as_member(address))


def without_place(address: str) -> str:
    """As if the archive were a folder, which is how lhotse and people name a member."""
    return f"{member.container}/{member.name}" if (member := as_member(address)) else address
