"""fairseq's lists: a root folder, then `path samples` lines; `.wrd`, `.ltr` and `.km` files match them line by line."""

import re
from collections.abc import Iterator
from itertools import dropwhile, repeat
from pathlib import Path

from manifests.readers.columns import find_roles
from manifests.readers.context import ReadContext
from zipssl.data.cut import Cut, clean_text, has_audio_suffix, unnamed_cut
from zipssl.data.text_files import TextFile
from zipssl.messages import format_count

_PADDING = '\t;, "'  # A spreadsheet pads short rows with these.
_ROW = re.compile(r'([^\t;]*[^\t;, "])"?[\t;, ]+"?(\d{3,})')


def is_fairseq_list(head_lines: list[str]) -> bool:
    rows = list(
        dropwhile(lambda line: not _audio_of(line), filter(None, (line.strip(_PADDING) for line in head_lines)))
    )
    above = [line for line in head_lines if line.strip(_PADDING)][: -len(rows) or None]
    has_header = any(len(cells := re.split("[\t;,]", line)) > 1 and find_roles(cells, {}) for line in above)
    return bool(rows) and all(map(_audio_of, rows)) and not has_header


def read_fairseq(path: Path, context: ReadContext) -> Iterator[Cut]:
    file = context.file(path)
    num_rows = sum(1 for _ in _rows(file))
    words, letters, labels = (_companion(file, suffix, context) for suffix in (".wrd", ".ltr", ".km"))
    columns = _aligned(words or letters, file, num_rows), _aligned(labels, file, num_rows)
    for (line, audio), text, clusters in zip(_rows(file), *columns, strict=False):
        cut = unnamed_cut(audio)
        if text and not words:
            text = text.replace(" ", "").replace("|", " ")
        cut.text, cut.labels, cut.line = clean_text(text), clusters, line
        yield cut


def _audio_of(line: str) -> str | None:
    match = _ROW.fullmatch(line) if len(line) < 4096 else None
    return match[1] if match and has_audio_suffix(match[1]) else None


def _rows(file: TextFile) -> Iterator[tuple[int, str]]:
    root, has_begun = "", False
    for number, padded in file.lines():
        if not (line := padded.strip(_PADDING)):
            continue
        if audio := _audio_of(line):
            has_begun = True
            yield number, audio if re.match(r"/|[A-Za-z]:[\\/]", audio) else root + audio
        elif has_begun:
            raise file.error(number, "this is not a path and a number of samples.", "Correct or remove the line.")
        else:
            root = line.rstrip("/\\") + "/"


def _companion(file: TextFile, suffix: str, context: ReadContext) -> TextFile | None:
    """`train.km` for `train.tsv`, or else the only file like `train.L9.km`."""
    stem = Path(file.path.name.removesuffix(".gz")).stem.lower()
    names = {path.name.lower().removesuffix(".gz"): path for path in sorted(file.path.parent.iterdir())}
    if stem + suffix in names:
        return context.file(names[stem + suffix])
    found = [path for name, path in names.items() if name.startswith(stem + ".") and name.endswith(suffix)]
    if len(found) > 1:
        cause = f"both {found[0].name} and {found[1].name} may belong to it."
        raise file.error(0, cause, f"Name the one that is meant {stem}{suffix}.")
    return context.file(found[0]) if found else None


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
