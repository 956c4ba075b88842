"""The rows of a delimited text file or an xlsx workbook, as lists of text."""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice, takewhile, tee, zip_longest
from pathlib import Path

from manifests.readers.columns import normalise_name
from zipssl.data.cut import has_audio_suffix
from zipssl.data.text_files import MAX_LINE_CHARS, TextFile

DELIMITERS = "\t;|,"  # A tie goes to the earlier one, which is rarer in transcripts.
MAX_WORKBOOK_BYTES = 1 << 32  # Unpacked. A full sheet of a million rows takes about a tenth of this.
_MAX_LINES_IN_CELL = 200

Row = tuple[int, list[str]]


def delimited_rows(lines: Iterable[tuple[int, str]], delimiter: str, is_clip: Callable[[str], bool]) -> Iterator[Row]:
    """Yield (line number, cells). Quotes follow CSV's rules where they can, and are otherwise part of the text.

    Common Voice and LJSpeech do not escape quotes, and one left open would make a CSV parser swallow the next rows.
    `is_clip` tells whether a cell without an extension names audio, which marks its line as a row of its own.
    """
    csv.field_size_limit(MAX_LINE_CHARS)

    def as_csv(line: str, following: Iterator[tuple[int, str]]) -> tuple[list[str], int]:
        """The cells of the row that starts with `line`, and the number of its further lines."""
        cells, later = line.split(delimiter), (text for _, text in islice(following, _MAX_LINES_IN_CELL))
        own = takewhile(lambda text: not _are_two_rows(cells, text.split(delimiter), width, delimiter, is_clip), later)
        texts = (text + "\n" for text in chain([line], own))
        with suppress(csv.Error):
            reader = csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=True)
            return next(reader), reader.line_num - 1
        return cells, 0

    (remaining,), width = tee(lines, 1), 0  # A second tee of it reads ahead without consuming.
    for number, line in remaining:
        cells, num_joined = as_csv(line, tee(remaining)[1]) if '"' in line else (line.split(delimiter), 0)
        for _ in range(num_joined):
            next(remaining)
        if any(map(str.strip, cells)):
            width = len(cells)
            yield number, cells


def _are_two_rows(
    first: list[str], second: list[str], width: int, delimiter: str, is_clip: Callable[[str], bool]
) -> bool:
    """Whether a line with an open quote and a later one are rows of their own, rather than parts of one row."""
    are_whole = min(len(first), len(second)) >= max(width, 2)
    name_audio = [any(has_audio_suffix(cell.strip(' "')) for cell in cells) for cells in (first, second)]
    name_clips = any(all(cell and is_clip(cell.strip()) for cell in pair) for pair in zip(first, second, strict=False))
    shapes = {re.sub(r"\d+", "0", cells[0]) for cells in (first, second)}
    have_like_ids = not any(name_audio) and len(shapes) == 1 and "0" in min(shapes)
    return all(name_audio) or (are_whole and (delimiter in "\t|" or have_like_ids or name_clips))


def text_column(rows: list[list[str]], key_place: int) -> int | None:
    """Where a table without a header has its transcript, if that is plain from the cells beside the key."""
    every = islice(zip_longest(*rows, fillvalue=""), len(rows[0]))
    columns = {place: cells for place, cells in enumerate(every) if place != key_place and "".join(cells).strip()}
    if len(columns) < 2:
        return min(columns, default=None)
    numbers = {place for place, cells in columns.items() if not any(map(str.isalpha, "".join(cells)))}
    wordy = [place for place in sorted(columns.keys() - numbers) if any(" " in cell.strip() for cell in columns[place])]
    # LJSpeech and FLEURS give each text twice, the second time normalised.
    pair = list(columns) if len(columns) == 2 else wordy[:2]
    texts = zip(*(map(normalise_name, columns[place]) for place in pair), strict=True)
    if len(pair) == 2 and any(raw and raw == normalised for raw, normalised in texts):
        return pair[1]
    may_have_times = any(place + 1 in numbers for place in numbers)
    return wordy[0] if len(wordy) == 1 and not may_have_times else None


def is_workbook(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False


def workbook_sheets(file: TextFile) -> Iterator[tuple[str, Iterator[Row]]]:
    """Yield (name, rows) for each visible sheet. Formulas give their saved values."""
    import openpyxl

    with zipfile.ZipFile(file.path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise file.error(0, f"the workbook unpacks to over {MAX_WORKBOOK_BYTES >> 30} GiB.", "Save it as CSV.")
    # Given a path, openpyxl would insist on an .xlsx extension.
    with file.path.open("rb") as stream, _reporting_damage(file):
        with warnings.catch_warnings(action="ignore"):  # It warns about cell styles.
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        for sheet in workbook.worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some programs declare a wrong size.
                yield sheet.title, _sheet_rows(sheet.iter_rows(values_only=True), file)


def _sheet_rows(rows: Iterable[tuple[object, ...]], file: TextFile) -> Iterator[Row]:
    with _reporting_damage(file):
        for number, values in enumerate(rows, 1):
            if any(map(str.strip, cells := list(map(_cell_text, values)))):
                yield number, cells


@contextmanager
def _reporting_damage(file: TextFile) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # openpyxl passes on whatever zipfile and its XML parser raise.
        raise file.error(0, f"the workbook is damaged ({error}).", "Save it again, as xlsx or CSV.") from error


def _cell_text(value: object) -> str:
    if isinstance(value, datetime.timedelta):
        return f"0:{value.total_seconds():.6f}"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)
