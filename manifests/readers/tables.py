"""CSV, TSV and xlsx tables, among them Common Voice, LJSpeech and Hugging Face's metadata.csv."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from manifests.readers.columns import RowReader, find_roles, normalise_name
from manifests.readers.context import ReadContext
from manifests.readers.table_rows import DELIMITERS, Row, delimited_rows, is_workbook, workbook_sheets
from manifests.readers.transcripts import text_beside
from zipssl.data.cut import Cut, has_audio_suffix, where
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile

_ROWS_SAMPLED = 40
_NAME_THEM = "Add a header with the names path, text, speaker, start and end, or use --columns path=NAME,text=NAME."


@dataclass(frozen=True)
class _TableLayout:
    header: list[str] | None
    line: int  # Of the header, or of the first row.
    num_rows_above: int  # Titles and the header.
    width: int
    places: dict[str, int]  # Of each role.
    names_audio: bool  # A column's values are audio files.


def is_table(path: Path, context: ReadContext, must_name_audio: bool) -> bool:
    for _, layout, _ in _tables(context.file(path), context):
        return layout.names_audio or not must_name_audio
    return False


def read_table(path: Path, context: ReadContext) -> Iterator[Cut]:
    file = context.file(path)
    locator = context.locator(path)
    for sheet, (title, layout, rows) in enumerate(_tables(file, context)):
        if sheet:
            context.note("only a workbook's first table is read; left out", f"sheet {title} of {path}")
            continue
        reader, names = RowReader(file), _checked_names(layout, file, context)
        for line, cells in rows:
            if cells == layout.header:  # Tables joined by `cat`.
                continue
            if _is_remark(cells, layout, locator):
                context.note("a row that names no audio was taken for a comment", where(path, line))
                continue
            if any(map(str.strip, cells[layout.width :])):
                cause = f"the row has {len(cells)} cells, but the table has {layout.width} columns."
                raise file.error(line, cause, "Put quotes around a text or a number that holds the separator.")
            cut = reader.cut({role: cells[at] for role, at in layout.places.items() if at < len(cells)}, names, line)
            if names.keys() <= {"path", "speaker", "id"}:
                cut.text = text_beside(locator.find(cut.audio), context)
            yield cut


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
    layouts = {
        delimiter: layout
        for delimiter in DELIMITERS
        if (layout := _find_layout(list(islice(delimited_rows(lines, delimiter), _ROWS_SAMPLED)), context, locator))
    }
    if layouts:
        delimiter, layout = max(layouts.items(), key=lambda x: (x[1].names_audio, bool(x[1].header), len(x[1].places)))
        yield "", layout, islice(delimited_rows(file.lines(), delimiter), layout.num_rows_above, None)


def _find_layout(sample: list[Row], context: ReadContext, locator: AudioLocator) -> _TableLayout | None:
    rows = [cells for _, cells in sample]
    first, audio_places = _first_audio(rows, locator)
    above = [(len(find_roles(cells, context.columns)), index) for index, cells in enumerate(rows[:first])]
    num_roles, index = max(above, default=(0, 0))
    if not num_roles and audio_places:
        # A row of several cells above the data is a header with unknown names; a row of one cell is a title.
        if not first or sum(map(bool, rows[first - 1])) < 2 or _is_like_data(rows[first - 1], rows[first]):
            return _headerless(sample, first, audio_places[0])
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
    return _TableLayout(header, sample[index][0], index + 1, len(header), places, bool(audio_places))


def _first_audio(rows: list[list[str]], locator: AudioLocator) -> tuple[int, list[int]]:
    """The first row that names audio, and the cells that do: by their extension, or failing that by being found."""
    for names_audio in (lambda cell: has_audio_suffix(cell) and not set(cell) & set("\t;|"), locator.finds_audio):
        for index, cells in enumerate(rows):
            if places := [place for place, cell in enumerate(cells[:64]) if cell and names_audio(cell.strip())]:
                return index, places
    return len(rows), []


def _is_like_data(cells: list[str], data: list[str]) -> bool:
    """Whether `cells` is a data row whose file is missing, rather than a header: it is numbered like the next."""
    return any(map(str.isdigit, cells[0])) and any(map(str.isdigit, data[0]))


def _headerless(sample: list[Row], first: int, path_place: int) -> _TableLayout:
    rows = [cells for _, cells in sample]
    while first and len(rows[first - 1]) > 1 and _is_like_data(rows[first - 1], rows[first]):
        first -= 1
    filled = sorted({place for cells in rows[first:] for place, cell in enumerate(cells) if cell.strip()})
    width = len(rows[first])
    others = [place for place in filled if place != path_place and place < width]
    # LJSpeech gives each text twice, the second time with its numbers spelled out.
    twice = len(others) == 2 and any(
        len(cells) == width and cells[others[0]] == cells[others[1]] for cells in rows[first:]
    )
    places = {"path": path_place} | ({"text": others[-1]} if len(others) == 1 or twice else {})
    return _TableLayout(None, sample[first][0], first, width, places, True)


def _checked_names(layout: _TableLayout, file: TextFile, context: ReadContext) -> dict[str, str]:
    """The column name of each role. Refuses a header that is ambiguous, and warns of one without a transcript."""
    if layout.header is None:
        if layout.width > 2 and "text" not in layout.places:
            raise file.error(layout.line, f"the table has {layout.width} columns and no header.", _NAME_THEM)
        return {role: role for role in layout.places}
    simple = [normalise_name(name) for name in layout.header]
    for role, name in context.columns.items():
        if normalise_name(name) not in simple:
            context.note("--columns names a column that a table lacks", f"{role}={name} in {file.path}")
    for place in layout.places.values():
        if simple[place] and simple.count(simple[place]) > 1:
            cause = f"two columns are named {layout.header[place].strip()!r}."
            raise file.error(layout.line, cause, "Rename or remove the one that is not meant.")
    known = {place for found in find_roles(layout.header, context.columns).values() for place in found}
    unknown = [
        name for place, name in enumerate(layout.header) if name and place not in {*known, layout.places["path"]}
    ]
    if unknown and "text" not in layout.places:
        what = "no transcript column was recognised (name it with --columns text=NAME)"
        context.note(what, f"{file.path} has {', '.join(unknown[:8])}")
    return {role: layout.header[place].strip() for role, place in layout.places.items()}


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
