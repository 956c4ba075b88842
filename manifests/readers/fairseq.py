"""fairseq's lists: a root folder, then `path samples` lines, with or without the samples.

The `.wrd`, `.ltr` and `.km` files match them line by line."""

import os
import re
from collections.abc import Iterator
from itertools import repeat, takewhile
from pathlib import Path

from manifests.readers.columns import WHOLE_NUMBER, find_roles
from manifests.readers.context import ReadContext
from zipssl.data.cut import Cut, clean_text, has_audio_suffix, unnamed_cut
from zipssl.data.text_files import TextFile
from zipssl.messages import format_count

_COMPANIONS = (".wrd", ".ltr", ".km")
_PADDING = '\t;, "'  # A spreadsheet pads short rows with these.
_ROW = re.compile(rf'([^\t;]*?[^\t;, "])"?[\t;, ]+"?(?=.{{3}})(?:{WHOLE_NUMBER})')


def is_fairseq_list(path: Path, head_lines: list[str]) -> bool:
    lines = list(filter(None, (line.strip(_PADDING) for line in head_lines)))
    above = list(takewhile(lambda line: not _audio_of(line), lines))
    rows = lines[len(above) :]
    has_header = any(len(cells := re.split("[\t;,]", line)) > 1 and find_roles(cells, {}) for line in above)
    if not rows or has_header or 2 * sum(bool(_audio_of(row)) for row in rows) <= len(rows):
        return False
    # Bare paths could be any table's only column, unless a root folder or a companion file marks them as fairseq's.
    has_root = bool(above) and (above[-1].startswith("/") or os.path.isdir(path.parent / above[-1]))
    has_companion = any(path.with_suffix(suffix).exists() for suffix in _COMPANIONS)
    return all(map(_ROW.fullmatch, rows)) or has_root or has_companion


def read_fairseq(path: Path, context: ReadContext) -> Iterator[Cut]:
    file = context.read(path)
    num_rows = sum(1 for _ in _rows(file))
    words, letters, labels = (_companion(file, suffix, context) for suffix in _COMPANIONS)
    columns = _aligned(words or letters, file, num_rows), _aligned(labels, file, num_rows)
    for (line, audio), text, clusters in zip(_rows(file), *columns, strict=False):
        cut = unnamed_cut(audio)
        if text and not words:
            text = text.replace(" ", "").replace("|", " ")
        cut.text, cut.labels, cut.line = clean_text(text), clusters, line
        if transcripts := words or letters:
            cut.text_source = f"{transcripts.path}, for line {line} of {path.name}"
        yield cut


def _audio_of(line: str) -> str | None:
    match = _ROW.fullmatch(line) if len(line) < 4096 else None
    audio = match[1] if match else "" if re.search(r"[\t;,|]", line) else line
    return audio if has_audio_suffix(audio) else None


def _rows(file: TextFile) -> Iterator[tuple[int, str]]:
    root, has_begun = "", False
    for number, padded in file.lines():
        if not (line := padded.strip(_PADDING)) or re.match(r"(?i)totals?[\t;, ]", line):
            continue
        if audio := _audio_of(line):
            has_begun = True
            yield number, audio if re.match(r"/|[A-Za-z]:[\\/]", audio) else root + audio
        elif has_begun or has_audio_suffix(re.split("[\t;,]", line)[0]):
            raise file.error(
                number, "this is not an audio path, or a path and a number of samples.", "Correct or remove the line."
            )
        else:
            root = line.rstrip("/\\") + "/"


def _companion(file: TextFile, suffix: str, context: ReadContext) -> TextFile | None:
    """`train.km` for `train.tsv`, or else the only file like `train.L9.km`."""
    stem = Path(file.path.name.removesuffix(".gz")).stem.lower()
    names = {path.name.lower().removesuffix(".gz"): path for path in sorted(file.path.parent.iterdir())}
    if stem + suffix in names:
        return context.read(names[stem + suffix])
    found = [path for name, path in names.items() if name.startswith(stem + ".") and name.endswith(suffix)]
    if len(found) > 1:
        cause = f"both {found[0].name} and {found[1].name} may belong to it."
        raise file.error(0, cause, f"Name the one that is meant {stem}{suffix}.")
    return context.read(found[0]) if found else None


def _aligned(companion: TextFile | None, file: TextFile, num_rows: int) -> Iterator[str | None]:
    """A line for each row. Blank lines count as empty entries only if there would be too few lines without them."""
    if companion is None:
        return repeat(None)
    num_lines = num_filled = last_filled = 0
    for num_lines, line in companion.lines(keep_blank=True):
        if line.strip():
            num_filled, last_filled = num_filled + 1, num_lines
    if num_filled != num_rows and not last_filled <= num_rows <= num_lines:
        cause = f"it has {format_count(num_filled, 'line')}, but {file.path.name} lists {num_rows:,}."
        raise companion.error(0, cause, "They must match line by line: make both again from the same list.")
    return (line for _, line in companion.lines(keep_blank=num_filled != num_rows))
