"""Read a CTM file: words or phones with their times."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from zipssl.data.text_files import TextFile
from zipssl.messages import format_count


class CtmLine(NamedTuple):
    cut_id: str
    start_s: float
    end_s: float
    symbol: str
    number: int


def ctm_remedy(unit: str) -> str:
    return f"Give lines of `CUT_ID CHANNEL START DURATION {unit}`, with times in seconds from the start of the cut"


def ctm_lines(file: TextFile, unit: str) -> Iterator[CtmLine]:
    """`unit` is PHONE or WORD, for messages."""
    remedy, is_empty = ctm_remedy(unit), True
    for number, text in file.lines():
        if text.lstrip().startswith((";;", "#")):
            continue
        # An id may hold spaces where tabs separate the fields.
        fields = [field.strip() for field in text.strip().split("\t")] if text.count("\t") >= 4 else text.split()
        if len(fields) < 5:
            raise file.error(number, f"this line has {format_count(len(fields), 'field')}, and needs 5", remedy)
        start_s, duration_s = (_seconds(word, file, number, remedy) for word in fields[2:4])
        is_empty = False
        yield CtmLine(fields[0], start_s, start_s + duration_s, fields[4], number)
    if is_empty:
        raise file.error(0, "the file holds no alignments", remedy)


def _seconds(word: str, file: TextFile, line: int, remedy: str) -> float:
    try:
        seconds = float(word.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise file.error(line, f"{word[:40]!r} is not a time in seconds", remedy)
    return seconds
