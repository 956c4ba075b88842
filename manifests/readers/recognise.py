"""Tell from its content what a file is, and read it."""

import os
import re
import tarfile
from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from pathlib import Path

from manifests.mirror import is_mirrored, mirrored
from manifests.readers.columns import find_roles
from manifests.readers.context import ReadContext
from manifests.readers.fairseq import is_fairseq_list, read_fairseq
from manifests.readers.json_rows import read_json_rows
from manifests.readers.kaldi import is_recording_list, read_kaldi
from manifests.readers.lhotse_manifests import read_cuts, read_recordings
from manifests.readers.table_rows import is_workbook
from manifests.readers.tables import is_table, read_table
from zipssl.data.cut import AUDIO_SUFFIXES, CommandRefused, Cut, has_audio_suffix, where
from zipssl.data.json_files import holds_entries
from zipssl.data.lhotse_format import move_audio
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile, is_binary
from zipssl.errors import UserError
from zipssl.urls import is_url

_AUDIO_MAGIC = re.compile(rb"RIFF....WAVE|RF64|fLaC|OggS|NIST_1A|ID3[\2-\4]|FORM....AIF|....ftypM4A", re.DOTALL)
_KEY = re.compile(r'"([^"\\]{1,40})"\s*:|^[ -]*(\w{1,40}):', re.MULTILINE)
_AUDIO_VALUE = re.compile(f'({"|".join(map(re.escape, AUDIO_SUFFIXES))})"', re.IGNORECASE)
_OTHER_FORMATS = {
    b"\x80": ("a pickle, which could run code", "Export the corpus as JSON lines or CSV."),
    b"\xd0\xcf\x11\xe0": ("an old or password-protected Office file", "Save it as xlsx or CSV."),
    b"PK\3\4": ("an archive", "Unpack it, or if it is a spreadsheet save it as xlsx or CSV."),
}
_MANIFEST_SUFFIX = re.compile(r"\.(csv|tsv|xlsx|jsonl?|scp)(\.gz)?$", re.IGNORECASE)
_DOCUMENT_SUFFIXES = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".odt", ".parquet", ".pkl")
_LINES_SAMPLED = 20


class Format(StrEnum):
    AUDIO = "audio files"
    CUTS = "lhotse cuts"
    RECORDINGS = "lhotse recordings"
    SUPERVISIONS = "lhotse supervisions"
    KALDI = "Kaldi data"
    FAIRSEQ = "fairseq list"
    JSON_ROWS = "NeMo-style JSON"
    TABLE = "table"


_READERS = {
    Format.CUTS: read_cuts,
    Format.KALDI: read_kaldi,
    Format.FAIRSEQ: read_fairseq,
    Format.JSON_ROWS: read_json_rows,
    Format.TABLE: read_table,
}


def recognise(path: Path, context: ReadContext, was_named: bool) -> Format | None:
    """The file's format. Unless the user named the file, it counts as a manifest only if it names audio files."""
    if _AUDIO_MAGIC.match(start := _start(path)):
        return Format.AUDIO
    if start.startswith(b"PK"):
        return Format.TABLE if is_workbook(path) and is_table(path, context, not was_named) else None
    head = context.file(path).head()
    if is_binary(head) or start.startswith(b"\x80"):
        return Format.AUDIO if has_audio_suffix(path.name) else None
    if holds_entries(head):
        return _kind_of_entries(head, context, was_named)
    lines = head.split("\n")
    lines = [line for line in (lines[:-1] if len(lines) > _LINES_SAMPLED else lines) if line.strip()][:_LINES_SAMPLED]
    if is_recording_list(path, lines):
        return Format.KALDI
    if is_fairseq_list(path, lines):
        return Format.FAIRSEQ
    if has_audio_suffix(path.name) and not _AUDIO_VALUE.search(head.replace("\n", '"')):
        return Format.AUDIO
    return Format.TABLE if is_table(path, context, not was_named) else None


def read_manifest(path: Path, kind: Format, context: ReadContext) -> Iterator[Cut]:
    """The manifest's cuts, with the paths of their audio resolved."""
    if kind is Format.RECORDINGS:
        cuts = read_recordings(path, _partner(path, kind, Format.SUPERVISIONS, context), context)
    elif kind is not Format.SUPERVISIONS:
        cuts = _READERS[kind](path, context)
    elif recordings := _partner(path, kind, Format.RECORDINGS, context):
        cuts = read_recordings(recordings, path, context)
    else:
        cause = f"{path} holds lhotse supervisions, and their recordings are not beside it."
        raise UserError(cause, "Name the two files alike, as supervisions_X and recordings_X.")
    locator = context.locator(path, is_lhotse=kind in (Format.CUTS, Format.RECORDINGS, Format.SUPERVISIONS))
    find = partial(_find_in_mirror, path, locator, context) if is_mirrored(path) else locator.find
    for cut in cuts:
        move_audio(cut, find)
        if cut.is_command and not context.settings.allow_commands:
            raise CommandRefused(where(path, cut.line), cut.audio)
        if cut.is_command:
            words = (word.strip("\"'") for word in re.findall(r"""'[^']*'|"[^"]*"|[^\s<|;]+""", cut.audio))
            cut.inputs = tuple(locator.find(word) for word in words if has_audio_suffix(word))
        yield cut


def _find_in_mirror(manifest: Path, locator: AudioLocator, context: ReadContext, written: str) -> str:
    """Audio that was not listed, as on a web server, is taken to lie where the manifest says."""
    if is_url(written):
        return str(local) if os.path.isfile(local := mirrored(written, context.scratch)) else written
    return os.path.normpath(manifest.parent / locator.find(written))


def found_format(path: Path, context: ReadContext) -> Format | None:
    """The format of a file met in a folder. An unreadable one is an error only if it has a manifest's extension."""
    try:
        return recognise(path, context, was_named=False)
    except (UserError, OSError):
        if _MANIFEST_SUFFIX.search(path.name):
            raise
        return None


def may_hold_text(path: Path) -> bool:
    try:
        return path.suffix.lower() in _DOCUMENT_SUFFIXES or not is_binary(TextFile(path).head())
    except UserError:
        return False


def unrecognised(path: Path, context: ReadContext) -> UserError:
    for magic, (what, remedy) in _OTHER_FORMATS.items():
        if _start(path).startswith(magic) and not is_workbook(path):
            return UserError(f"{path} is {what}.", remedy)
    if tarfile.is_tarfile(path):
        return UserError(f"{path} is a compressed tar.", "Give it a name that ends in .tar.gz, and add --pack.")
    if not is_workbook(path) and not context.file(path).head().strip():
        return UserError(f"{path} is empty.", "Give a folder of audio, a manifest or a table.")
    return UserError(
        f"{path} is in no known corpus format: no column or key in it names audio files.",
        "Give a folder of audio with any transcripts inside it, a manifest, a table with a `path` column, or --recipe.",
    )


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _kind_of_entries(head: str, context: ReadContext, was_named: bool) -> Format | None:
    keys = {quoted or bare for quoted, bare in _KEY.findall(head)}
    if "format_version" in keys:  # One of our own reports.
        return None
    if keys & {"tracks", "supervisions"} or "PaddingCut" in head or {"recording", "sources"} <= keys:
        return Format.CUTS
    if {"sources", "sampling_rate"} <= keys:
        return Format.RECORDINGS
    if "path" in find_roles(list(keys), context.columns):
        return Format.JSON_ROWS if was_named or _AUDIO_VALUE.search(head) else None
    if {"recording_id", "start"} <= keys and "storage_type" not in keys:
        return Format.SUPERVISIONS
    return Format.CUTS if was_named else None  # Its reader names what is missing.


def _partner(path: Path, kind: Format, wanted: Format, context: ReadContext) -> Path | None:
    """The other half of a pair of manifests: by its name, or as the only one in the folder."""
    own, other = (each.split()[1].removesuffix("s") for each in (kind, wanted))
    siblings = [each for each in sorted(path.parent.iterdir()) if each.is_file() and not has_audio_suffix(each.name)]
    if own in (name := path.name.lower().partition(".json")[0]):
        for sibling in siblings:
            if sibling.name.lower().partition(".json")[0] == name.replace(own, other):
                return sibling
    kinds = {sibling: found_format(sibling, context) for sibling in siblings[:100] if sibling != path}
    found = [sibling for sibling in kinds if kinds[sibling] is wanted]
    return found[0] if len(found) == 1 and kind not in kinds.values() else None
