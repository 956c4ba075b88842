"""What the readers of archives share: listing a tar, measuring audio as it passes, and naming a sample's fields."""

import bz2
import gzip
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple, cast

from manifests.leaks import checksum_of
from manifests.ledger import Item, Reason
from manifests.readers.columns import find_roles
from manifests.readers.context import ReadContext
from manifests.splits import split_of
from manifests.threads import map_in_threads
from zipssl.audio.io import AudioInfo, probe_audio
from zipssl.data.cut import Cut, clean_text, has_audio_suffix, unnamed_cut
from zipssl.data.lhotse_sources import to_json
from zipssl.errors import AudioError, UserError
from zipssl.storage.address import Member
from zipssl.storage.ranges import open_for_scan
from zipssl.storage.tar import damaged, scan_tar
from zipssl.urls import is_url

PACK_ONCE = "Add --pack, which copies the audio once into Shar archives that can be"
_DECOMPRESSORS = {b"\x1f\x8b\x08": gzip.open, b"BZh91AY&SY": bz2.open, b"\xfd7zXZ": lzma.open}
_LARGEST_HELD_BYTES = 1 << 23  # A larger member is read again when it is measured.
_SAMPLE_ROLES = ("text", "speaker", "language", "split", "id")  # A sample's times tell where it was cut from.


class Listed(NamedTuple):
    member: Member
    content: bytes | None = None  # of what is not audio
    info: AudioInfo | None = None  # None if it is not sound audio, or was not read
    checksum: tuple[int, int] | None = None

    def measured(self, cut: Cut) -> Cut:
        if self.info:
            cut.info, cut.checksum = self.info, self.checksum
        return cut


def is_audio_member(name: str) -> bool:
    return has_audio_suffix(name) or name.endswith(".original")  # Shar's name for audio in its first format


def list_tar(container: str, context: ReadContext, reads: bool = True) -> Iterator[Listed]:
    """Audio is measured while its bytes are at hand, so that a bucket is read only once."""
    with _open(container) as file:
        start = file.read(16)
        for magic, decompress in _DECOMPRESSORS.items():
            file.seek(0)
            if start.startswith(magic):
                if not context.settings.pack:
                    raise UserError(f"{container} is compressed, so no cut in it can be read on its own.", PACK_ONCE)
                copy = spill_path(container, context)
                try:
                    with decompress(file) as plain, copy.open("wb") as target:  # type: ignore[operator]
                        shutil.copyfileobj(plain, target)
                except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError) as error:
                    raise damaged(container, error) from None
                yield from list_tar(str(copy), context, reads)
                return

        def with_content(member: Member) -> Listed:
            start, size = member.where
            if not reads or size > _LARGEST_HELD_BYTES:
                return Listed(member)
            file.seek(start)
            return Listed(member, file.read(size))

        def leave_out(name: str) -> None:
            item = Item.AUDIO if is_audio_member(name) else Item.TEXT_FILE
            context.ledger.record(item, f"{container}/{name}", Reason.LINK)

        members = map(with_content, scan_tar(file, container, leave_out))
        yield from map_in_threads(_measure_if_audio, members, context.settings.num_workers)


def measure_member(listed: Listed) -> Listed:
    """Faults are left for the step that measures all audio, and reports them."""
    with suppress(AudioError):
        if listed.content:
            return Listed(
                listed.member, None, probe_audio(str(listed.member), listed.content), checksum_of(listed.content)
            )
    return Listed(listed.member)


def spill_path(container: str, context: ReadContext) -> Path:
    """For a copy that can be read at random, until --pack has been through it."""
    return Path(tempfile.mkdtemp(dir=context.scratch)).absolute() / container.rpartition("/")[2]


def sample_cut(audio: str, fields: Mapping[str, object], place: str, context: ReadContext) -> Cut:
    """The cut of a WebDataset sample or a parquet row. The fields that have no role go into its `custom`."""
    present = {name: value for name, value in fields.items() if value is not None}
    scalars = tuple(name for name, value in present.items() if isinstance(value, str | int | float))
    names = _names_of_roles(scalars, tuple(context.columns.items()))
    cells = {role: clean_text(str(present[name])) for role, name in names.items()}
    if not isinstance(present.get(names.get("text", "")), str):  # The number of a class is no transcript.
        cells.pop("text", None)
    cut = unnamed_cut(audio)
    cut.text, cut.speaker, cut.language = cells.get("text"), cells.get("speaker"), cells.get("language")
    cut.id, cut.split, cut.text_source = cells.get("id") or cut.id, split_of(cells.get("split") or ""), place
    used = {names[role] for role in cells if role != "id" and (role != "split" or cut.split)}
    if custom := {name: value for name, value in present.items() if name not in used}:
        cut.entry = to_json({"custom": custom})
    return cut


@lru_cache(64)
def _names_of_roles(names: tuple[str, ...], given: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {role: names[places[0]] for role, places in find_roles(names, dict(given)).items() if role in _SAMPLE_ROLES}


def _measure_if_audio(listed: Listed) -> Listed:
    return measure_member(listed) if is_audio_member(listed.member.name) else listed


def _open(container: str) -> IO[bytes]:
    return cast(IO[bytes], open_for_scan(container)) if is_url(container) else open(container, "rb")
