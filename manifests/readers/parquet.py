"""Parquet with a column of encoded audio, as Hugging Face's datasets writes it."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from manifests.ledger import Item, Reason
from manifests.readers.columns import find_roles
from manifests.readers.context import ReadContext
from manifests.readers.members import PACK_ONCE, Listed, measure_member, sample_cut, spill_path
from manifests.threads import map_in_threads
from zipssl.data.cut import Cut, file_stem
from zipssl.errors import UserError
from zipssl.messages import format_bytes
from zipssl.storage.address import Member
from zipssl.storage.parquet import import_parquet
from zipssl.storage.ranges import RangeFile, open_for_scan
from zipssl.storage.tar import damaged

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

MAX_GROUP_BYTES = 1 << 26  # of compressed audio, all of which is decoded to read one row
_FEW_ROWS = 4
_BATCH_ROWS, _BUFFER_BYTES = 16, 1 << 20
_GAP_BYTES = 1 << 16  # between two values, for a page's header with its statistics
_SLOW = "slow to train on, as each cut costs its whole compressed row group (--pack copies the audio once)"


class _Row(NamedTuple):
    audio: Listed | str  # or the path of a file
    fields: dict[str, object]
    number: int


def read_parquet(container: str, context: ReadContext) -> Iterator[Cut]:
    parquet = import_parquet()
    from pyarrow import ArrowException

    def measured(row: _Row) -> _Row:
        return row._replace(audio=measure_member(row.audio)) if isinstance(row.audio, Listed) else row

    with open_for_scan(container) as file, ExitStack() as stack:
        try:
            table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            rows = _rows(table, file, container, stack, context)
            for audio, fields, number in map_in_threads(measured, rows, context.settings.num_workers):
                address = audio if isinstance(audio, str) else str(audio.member)
                cut = sample_cut(address, fields, f"{container}, row {number + 1}", context)
                yield cut if isinstance(audio, str) else audio.measured(cut)
        except ArrowException as error:
            raise damaged(container, error) from None
        except OSError as error:  # pyarrow's, for a page that it cannot decode, has no number
            raise error if error.errno else damaged(container, error) from None


def _rows(
    table: "ParquetFile", file: RangeFile, container: str, stack: ExitStack, context: ReadContext
) -> Iterator[_Row]:
    if (column := _audio_column(table, container, context)) is None:
        context.ledger.record(Item.TEXT_FILE, container, Reason.UNRECOGNISED)
        return
    name, number = table.schema.column(column).path.removesuffix(".bytes"), 0
    others = [field.name for field in table.schema_arrow if field.name != name and not field.type.num_fields]
    locator, spill = context.locator(Path(container)), None
    for group in range(table.num_row_groups):
        chunk = table.metadata.row_group(group).column(column)
        cursor = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
        batches = table.iter_batches(_BATCH_ROWS, [group], [name, *others], use_threads=False)
        for row, fields in enumerate(fields for batch in batches for fields in batch.to_pylist()):
            value = fields.pop(name)
            content, path = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, None)
            fields = {key: each for key, each in fields.items() if isinstance(each, str | int | float)}
            label = path.replace("\\", "/") if path else f"{file_stem(container)}-{number}"
            label = "/".join(label.partition("::")[0].split("/")[-2:])
            if content is None and path:
                yield _Row(locator.find(path), fields, number)
            elif not content:  # It is reported when it is measured, and says nothing about the layout.
                yield _Row(Listed(Member(container, "row", (group, row, column), label)), fields, number)
            else:
                start = _find(file, content, cursor) if chunk.compression == "UNCOMPRESSED" else None
                if start is not None:
                    member, cursor = Member(container, "plain", (start, len(content)), label), start + len(content)
                elif context.settings.pack:
                    spill = spill or stack.enter_context(spill_path(container, context).open("wb", buffering=0))
                    member = _spilled(spill, content, label)
                else:
                    _check_group(container, chunk.total_uncompressed_size, chunk.num_values, row, context)
                    member = Member(container, "row", (group, row, column), label)
                yield _Row(Listed(member, content), fields, number)
            number += 1


def _audio_column(table: "ParquetFile", container: str, context: ReadContext) -> int | None:
    """Its place among the leaves of the schema."""
    leaves = [table.schema.column(index) for index in range(len(table.schema.names))]
    binary = {
        leaf.path.removesuffix(".bytes"): index
        for index, leaf in enumerate(leaves)
        if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE" and not leaf.max_repetition_level
    }
    names = [name for name in binary if name in table.schema_arrow.names]
    if places := find_roles(names, context.columns).get("path"):
        return binary[names[places[0]]]
    if len(names) > 1:
        raise UserError(f"{container} has several binary columns: {', '.join(names)}.", "Pass --columns path=NAME.")
    if not names and any(leaf.path.partition(".")[2].startswith("array.") for leaf in leaves):
        cause = f"{container} holds its audio as lists of numbers, and only encoded audio is read."
        raise UserError(cause, "Cast the column to datasets.Audio, and write the file again.")
    return binary[names[0]] if names else None


def _find(file: RangeFile, content: bytes, cursor: int) -> int | None:
    """Uncompressed values stand one after another, each behind its length, so they can be read as a tar's are."""
    stored = len(content).to_bytes(4, "little") + content
    place = file.read_at(cursor, len(stored) + _GAP_BYTES).find(stored)
    return None if place < 0 else cursor + place + 4


def _spilled(spill: IO[bytes], content: bytes, label: str) -> Member:
    spill.write(len(content).to_bytes(4, "little") + content)
    return Member(spill.name, "plain", (spill.tell() - len(content), len(content)), label)


def _check_group(container: str, num_bytes: int, num_rows: int, row: int, context: ReadContext) -> None:
    if num_bytes > MAX_GROUP_BYTES and num_rows > 1:
        cause = (
            f"{container} has a compressed row group of {format_bytes(num_bytes)}, so no cut can be read on its own."
        )
        raise UserError(cause, PACK_ONCE)
    if num_rows > _FEW_ROWS and row == 0:
        context.note(_SLOW, f"{num_rows:,} rows in {container}")
