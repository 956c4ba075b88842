"""CSV, TSV and xlsx tables, among them Common Voice, LJSpeech and Hugging Face's metadata.csv."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from manifests.readers.columns import RowReader, candidates, simplified
from manifests.readers.options import ReadOptions
from manifests.readers.table_rows import DELIMITERS, Row, delimited_rows, is_workbook, workbook_sheets
from manifests.readers.transcripts import text_beside
from zipssl.data.cut import Cut, has_audio_suffix, where
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile

_ROWS_SAMPLED = 40
_NAME_THEM = "Add a header with the names path, text, speaker, start and end, or use --columns path=NAME,text=NAME."


@dataclass(frozen=True)
class _Layout:
    header: list[str] | None
    line: int  # Of the header, or of the first row.
    num_rows_above: int  # Titles and the header.
    width: int
    places: dict[str, int]  # Of each role.
    names_audio: bool  # Its values were seen to be audio files, whatever the header says.

    @property
    def merit(self) -> tuple[bool, bool, int]:
        return self.names_audio, self.header is not None, len(self.places)


def is_table(path: Path, options: ReadOptions, must_name_audio: bool) -> bool:
    for _, layout, _ in _tables(options.file(path), options):
        return layout.names_audio or not must_name_audio
    return False


def read_table(path: Path, options: ReadOptions) -> Iterator[Cut]:
    file = options.file(path)
    locator = options.locator(path)
    for sheet, (title, layout, rows) in enumerate(_tables(file, options)):
        if sheet:
            options.notes.add("only a workbook's first table is read; left out", f"sheet {title} of {path}")
            continue
        reader, names = RowReader(file, options.allow_commands), _checked_names(layout, file, options)
        for line, cells in rows:
            if cells == layout.header:  # Tables joined by `cat`.
                continue
            if _is_remark(cells, layout, locator):
                options.notes.add("passed over as a remark", where(path, line))
                continue
            if any(map(str.strip, cells[layout.width :])):
                cause = f"the row has {len(cells)} cells, but the table has {layout.width} columns."
                raise file.error(line, cause, "Put quotes around a text or a number that holds the separator.")
            cut = reader.cut({role: cells[at] for role, at in layout.places.items() if at < len(cells)}, names, line)
            if not cut.is_command:
                cut.audio = locator.find(cut.audio)
            if names.keys() <= {"path", "speaker", "id"}:
                cut.text = text_beside(cut.audio, options)
            yield cut


def _tables(file: TextFile, options: ReadOptions) -> Iterator[tuple[str, _Layout, Iterator[Row]]]:
    """Yield (sheet name, layout, the rows below the header)."""
    locator = options.locator(file.path)
    if is_workbook(file.path):
        for title, rows in workbook_sheets(file):
            sample = list(islice(rows, _ROWS_SAMPLED))
            if layout := _find_layout(sample, options, locator):
                yield title, layout, chain(sample[layout.num_rows_above :], rows)
        return
    lines = list(islice(file.lines(), 4 * _ROWS_SAMPLED))
    layouts = {
        delimiter: layout
        for delimiter in DELIMITERS
        if (layout := _find_layout(list(islice(delimited_rows(lines, delimiter), _ROWS_SAMPLED)), options, locator))
    }
    if layouts:
        delimiter = max(layouts, key=lambda delimiter: layouts[delimiter].merit)
        layout = layouts[delimiter]
        yield "", layout, islice(delimited_rows(file.lines(), delimiter), layout.num_rows_above, None)


def _find_layout(sample: list[Row], options: ReadOptions, locator: AudioLocator) -> _Layout | None:
    rows = [cells for _, cells in sample]
    first, audio_places = _first_audio(rows, locator)
    above = [(len(candidates(cells, options.columns)), index) for index, cells in enumerate(rows[:first])]
    num_roles, index = max(above, default=(0, 0))
    if not num_roles and audio_places:
        # A title has one cell, so a fuller row is a header in words that we do not know.
        if not first or sum(map(bool, rows[first - 1])) < 2 or _is_like_data(rows[first - 1], rows[first]):
            return _headerless(sample, first, audio_places[0])
        index = first - 1
    elif not num_roles:
        return None
    header = rows[index]
    roles = candidates(header, options.columns)
    paths = roles.get("path", [])
    if "path" not in options.columns or not paths:
        paths = [place for place in paths if place in audio_places] or paths or audio_places
    if not paths or paths[0] >= len(header):
        return None
    places = {role: found[0] for role, found in roles.items() if found[0] != paths[0]} | {"path": paths[0]}
    if not places.keys() & {"start", "end"}:
        places.pop("duration", None)  # It only describes the file, in a unit that is often not stated.
    return _Layout(header, sample[index][0], index + 1, len(header), places, bool(audio_places))


def _first_audio(rows: list[list[str]], locator: AudioLocator) -> tuple[int, list[int]]:
    """The first row that names audio, and the cells that do: by their extension, or failing that by being found."""
    for names_audio in (lambda cell: has_audio_suffix(cell) and not set(cell) & set("\t;|"), locator.finds_audio):
        for index, cells in enumerate(rows):
            if places := [place for place, cell in enumerate(cells[:64]) if cell and names_audio(cell.strip())]:
                return index, places
    return len(rows), []


def _is_like_data(cells: list[str], data: list[str]) -> bool:
    """A first row whose audio is missing, in a table that names its files without extensions."""
    return any(map(str.isdigit, cells[0])) and any(map(str.isdigit, data[0]))


def _headerless(sample: list[Row], first: int, path_place: int) -> _Layout:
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
    return _Layout(None, sample[first][0], first, width, places, True)


def _checked_names(layout: _Layout, file: TextFile, options: ReadOptions) -> dict[str, str]:
    """What the table calls each role, once it is sure that no column is being misread."""
    if layout.header is None:
        if layout.width > 2 and "text" not in layout.places:
            raise file.error(layout.line, f"the table has {layout.width} columns and no header.", _NAME_THEM)
        return {role: role for role in layout.places}
    simple = [simplified(name) for name in layout.header]
    for role, name in options.columns.items():
        if simplified(name) not in simple:
            options.notes.add("--columns names a column that a table lacks", f"{role}={name} in {file.path}")
    for place in layout.places.values():
        if simple[place] and simple.count(simple[place]) > 1:
            cause = f"two columns are named {layout.header[place].strip()!r}."
            raise file.error(layout.line, cause, "Rename or remove the one that is not meant.")
    known = {place for found in candidates(layout.header, options.columns).values() for place in found}
    unknown = [
        name for place, name in enumerate(layout.header) if name and place not in {*known, layout.places["path"]}
    ]
    if unknown and "text" not in layout.places:
        what = "no transcript column was recognised (name it with --columns text=NAME)"
        options.notes.add(what, f"{file.path} has {', '.join(unknown[:8])}")
    return {role: layout.header[place].strip() for role, place in layout.places.items()}


def _is_remark(cells: list[str], layout: _Layout, locator: AudioLocator) -> bool:
    """A comment, a footnote or a row of totals."""
    place = layout.places["path"]
    audio = cells[place].strip() if place < len(cells) else ""
    if has_audio_suffix(audio) or audio.endswith("|"):
        return False
    first, *others = filter(None, map(str.strip, cells))
    is_alone = (
        not others and layout.width > 1 and not any(has_audio_suffix(word) for word in re.split("[\t;|,]", first))
    )
    is_marked = first.startswith("#") or simplified(first[:20]) in ("total", "totals", "sum", "grandtotal")
    return (is_alone or is_marked) and not os.path.isfile(locator.find(audio))
