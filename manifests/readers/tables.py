"""CSV, TSV and xlsx tables, among them Common Voice, LJSpeech and Hugging Face's metadata.csv."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from manifests.readers.columns import find_roles, is_audio_path, normalise_name
from manifests.readers.context import ReadContext
from manifests.readers.rows import Entry, read_entries
from manifests.readers.table_rows import DELIMITERS, Row, delimited_rows, is_workbook, text_column, workbook_sheets
from manifests.splits import are_splits, split_of
from zipssl.data.cut import Cut, has_audio_suffix, where
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile

_ROWS_SAMPLED = 40
_NAME_THEM = "Add a header with the names path, text, speaker, start and end, or number them, as in --columns text=4."
_CHANNEL_COLUMN = re.compile(r"left|right|caller|agent|ch(an(nel)?)?\W?\d|[\W_][ablr]$|\d$", re.IGNORECASE)


@dataclass(frozen=True)
class _TableLayout:
    header: list[str] | None
    line: int  # Of the header, or of the first row.
    num_rows_above: int  # Titles and the header.
    width: int
    places: dict[str, int]  # Of each role.
    names_audio: bool  # A column's values are audio files, and not just a note of where the clips were cut from.
    audio_places: tuple[int, ...] = ()  # Of all the columns that name audio.


def is_table(path: Path, context: ReadContext, must_name_audio: bool) -> bool:
    for _, layout, _ in _tables(context.file(path), context):
        return layout.names_audio or not must_name_audio
    return False


def read_table(path: Path, context: ReadContext) -> Iterator[Cut]:
    file = context.read(path)
    for sheet, (title, layout, rows) in enumerate(_tables(file, context)):
        if sheet and not split_of(title):
            context.note("only a workbook's first table is read; left out", f"sheet {title} of {path}")
            continue
        _check_layout(layout, file, context)
        for cut in read_entries(_entries(layout, rows, file, context), file, context):
            cut.split = cut.split or split_of(title)
            yield cut


def _entries(layout: _TableLayout, rows: Iterator[Row], file: TextFile, context: ReadContext) -> Iterator[Entry]:
    locator, header = context.locator(file.path), layout.header or [""] * layout.width
    columns = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    names = {role: columns[place] for role, place in layout.places.items() if place < layout.width}
    for line, cells in rows:
        if cells == layout.header:  # Tables joined by `cat`.
            continue
        if _is_remark(cells, layout, locator):
            context.note("a row that names no audio was taken for a comment", where(file.path, line))
        elif any(map(str.strip, cells[layout.width :])):
            cause = f"the row has {len(cells)} cells, but the table has {layout.width} columns."
            raise file.error(line, cause, "Put quotes around a text or a number that holds the separator.")
        else:
            yield Entry(line, dict(zip(columns, cells, strict=False)), names)


def _tables(file: TextFile, context: ReadContext) -> Iterator[tuple[str, _TableLayout, Iterator[Row]]]:
    """Yield (sheet name, layout, the rows below the header)."""
    locator = context.locator(file.path)
    if is_workbook(file.path):
        for title, rows in workbook_sheets(file):
            sample = list(islice(rows, _ROWS_SAMPLED))
            if layout := _find_layout(sample, context, locator):
                yield title, layout, chain(sample[layout.num_rows_above :], rows)
        return
    lines = list(islice(file.lines(), 4 * _ROWS_SAMPLED))
    layouts = {}
    for delimiter in DELIMITERS:
        sample = list(islice(delimited_rows(lines, delimiter, locator.finds_audio), _ROWS_SAMPLED))
        if layout := _find_layout(sample, context, locator):
            layouts[delimiter] = layout
    if layouts:
        delimiter, layout = max(layouts.items(), key=lambda x: (x[1].names_audio, bool(x[1].header), len(x[1].places)))
        rows = delimited_rows(file.lines(), delimiter, locator.finds_audio)
        yield "", layout, islice(rows, layout.num_rows_above, None)


def _find_layout(sample: list[Row], context: ReadContext, locator: AudioLocator) -> _TableLayout | None:
    rows = [cells for _, cells in sample]
    first, audio_places = _first_audio(rows, locator)
    named = (cells[place].strip() for cells in rows[first:] for place in audio_places if place < len(cells))
    is_found = any(os.path.isfile(locator.find(name)) for name in named)
    above = [(len(find_roles(cells, context.columns)), index) for index, cells in enumerate(rows[:first])]
    num_roles, index = max(above, default=(0, 0))
    if not num_roles and audio_places:
        # A row of several cells above the data is a header with unknown names; a row of one cell is a title.
        if not first or sum(map(bool, rows[first - 1])) < 2 or _is_like_data(rows[first - 1], rows[first]):
            return _headerless(sample, first, audio_places[0], is_found, context)
        index = first - 1
    elif not num_roles:
        return None
    header = rows[index]
    roles = find_roles(header, context.columns)
    paths = roles.get("path", [])
    if "path" not in context.columns or not paths:
        paths = [place for place in paths if place in audio_places] or paths or audio_places
    if not paths or paths[0] >= len(header):
        return None
    places = {role: found[0] for role, found in roles.items() if found[0] != paths[0]} | {"path": paths[0]}
    if not places.keys() & {"start", "end"}:
        places.pop("duration", None)  # It only describes the file, in a unit that is often not stated.
    is_path_column = "path" in roles and bool(audio_places) and "://" not in rows[first][audio_places[0]]
    names_audio = is_found or is_path_column
    return _TableLayout(header, sample[index][0], index + 1, len(header), places, names_audio, tuple(audio_places))


def _first_audio(rows: list[list[str]], locator: AudioLocator) -> tuple[int, list[int]]:
    """The first row that names audio, and the cells that do: by their extension, or failing that by being found."""
    for names_audio in (is_audio_path, locator.finds_audio):
        for index, cells in enumerate(rows):
            if places := [place for place, cell in enumerate(cells[:64]) if cell and names_audio(cell.strip())]:
                return index, places
    return len(rows), []


def _is_like_data(cells: list[str], data: list[str]) -> bool:
    """Whether `cells` is a data row whose file is missing, rather than a header: it is numbered like the next."""
    return any(map(str.isdigit, cells[0])) and any(map(str.isdigit, data[0]))


def _headerless(sample: list[Row], first: int, path_place: int, is_found: bool, context: ReadContext) -> _TableLayout:
    rows = [cells for _, cells in sample]
    while first and len(rows[first - 1]) > 1 and _is_like_data(rows[first - 1], rows[first]):
        first -= 1
    places = {"path": path_place}
    if (place := text_column(rows[first:], path_place)) is not None:
        values = {cells[place].strip().lower() for cells in rows[first:] if place < len(cells)}
        places["split" if "train" in values and are_splits(values) else "text"] = place
    places |= {role: int(name) - 1 for role, name in context.columns.items() if re.fullmatch(r"[1-9]\d?", name)}
    return _TableLayout(None, sample[first][0], first, len(rows[first]), places, is_found)


def _check_layout(layout: _TableLayout, file: TextFile, context: ReadContext) -> None:
    """Refuses columns that are ambiguous."""
    if layout.header is None:
        if layout.width > 2 and "text" not in layout.places:
            raise file.error(layout.line, f"the table has {layout.width} columns and no header.", _NAME_THEM)
        if layout.width > 3 and "text" not in context.columns:
            column = f"column {layout.places['text'] + 1} of {file.path}"
            context.note("taken for the transcript, in a table without a header (or use --columns text=N)", column)
        return
    simple = [normalise_name(name) for name in layout.header]
    for role, name in context.columns.items():
        if normalise_name(name) not in simple:
            context.note("--columns names a column that a table lacks", f"{role}={name} in {file.path}")
    for place in layout.places.values():
        if simple[place] and simple.count(simple[place]) > 1:
            cause = f"two columns are named {layout.header[place].strip()!r}."
            raise file.error(layout.line, cause, "Rename or remove the one that is not meant.")
    sides = [
        name for at, name in enumerate(layout.header) if at in layout.audio_places and _CHANNEL_COLUMN.search(name)
    ]
    if len(sides) > 1 and "text" in layout.places and "path" not in context.columns:
        cause = f"each row has two audio files ({sides[0]} and {sides[1]}), and one transcript."
        raise file.error(layout.line, cause, "Give each file a row with its own words, or choose one with --columns.")


def _is_remark(cells: list[str], layout: _TableLayout, locator: AudioLocator) -> bool:
    """A comment, a footnote or a row of totals."""
    place = layout.places["path"]
    audio = cells[place].strip() if place < len(cells) else ""
    if has_audio_suffix(audio) or audio.endswith("|"):
        return False
    first, *others = filter(None, map(str.strip, cells))
    is_alone = (
        not others and layout.width > 1 and not any(has_audio_suffix(word) for word in re.split("[\t;|,]", first))
    )
    is_marked = first.startswith("#") or normalise_name(first[:20]) in ("total", "totals", "sum", "grandtotal")
    return (is_alone or is_marked) and not os.path.isfile(locator.find(audio))
