"""Archives that are read in place: telling their kinds apart."""

import os
import tarfile
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

from manifests.mirror import TAR_SUFFIXES, unmirrored
from manifests.readers.context import ReadContext
from manifests.readers.parquet import read_parquet
from manifests.readers.shar import read_shar, shard_of
from manifests.readers.webdataset import read_webdataset
from zipssl.data.cut import Cut
from zipssl.storage.tar import is_header


class Archive(StrEnum):
    SHAR = "lhotse Shar"
    TAR = "WebDataset tar"
    PARQUET = "parquet"


def archive_by_name(name: str) -> Archive | None:
    name = name.lower()
    return Archive.PARQUET if name.endswith(".parquet") else Archive.TAR if name.endswith(TAR_SUFFIXES) else None


def archive_kind(path: Path) -> Archive | None:
    """Of a file that the user named."""
    if shard_of(path):
        return Archive.SHAR
    if kind := archive_by_name(path.name):
        return kind
    with path.open("rb") as file:
        start = file.read(tarfile.BLOCKSIZE)
    return Archive.PARQUET if start.startswith(b"PAR1") else Archive.TAR if is_header(start) else None


def read_archive(path: Path, kind: Archive, context: ReadContext) -> Iterator[Cut]:
    if kind is Archive.SHAR:
        return read_shar(path, context)
    return (read_parquet if kind is Archive.PARQUET else read_webdataset)(unmirrored(os.path.abspath(path)), context)
