"""Reading phone alignments from a CTM file."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipssl.data.text_files import TextFile

_REMEDY = "Give lines of `CUT_ID CHANNEL START DURATION PHONE`, with times in seconds from the start of the cut"
_ROUNDING_S = 0.021  # by which neighbours may overlap, when starts and durations were rounded apart
_PAST_END_S = 0.1


class Phone(NamedTuple):
    start_s: float
    end_s: float
    symbol: int
    line: int


@dataclass(frozen=True)
class Alignments:
    file: TextFile
    phones: dict[str, list[Phone]]  # by cut id, in order of time
    num_symbols: int

    def check_fits(self, cut_id: str, duration_s: float) -> None:
        last = self.phones[cut_id][-1]
        if last.end_s > duration_s + _PAST_END_S:
            cause = f"this phone ends at {last.end_s:g} s, but cut {cut_id} lasts {duration_s:.2f} s"
            raise self.file.error(last.line, cause, _REMEDY)

    def symbols_of_frames(self, cut_id: str, num_frames: int, rate_hz: int) -> NDArray[np.int64]:
        """The phone at the middle of each frame, or -1 where there is none."""
        middles_s = (np.arange(num_frames) + 0.5) / rate_hz + 1e-6  # a middle on a boundary goes to the later phone
        symbols = np.full(num_frames, -1)
        for phone in self.phones[cut_id]:
            symbols[slice(*np.searchsorted(middles_s, [phone.start_s, phone.end_s]))] = phone.symbol
        return symbols


def read_ctm(path: Path) -> Alignments:
    file = TextFile(path)
    symbols: dict[str, int] = {}
    phones = defaultdict(list)
    for line, text in file.lines():
        if text.lstrip().startswith((";;", "#")):
            continue
        # An id may hold spaces where tabs separate the fields.
        fields = [field.strip() for field in text.strip().split("\t")] if text.count("\t") >= 4 else text.split()
        if len(fields) < 5:
            raise file.error(line, f"this line has {len(fields)} field(s), and a CTM line has at least 5", _REMEDY)
        start_s, duration_s = (_seconds(word, file, line) for word in fields[2:4])
        phones[fields[0]].append(
            Phone(start_s, start_s + duration_s, symbols.setdefault(fields[4], len(symbols)), line)
        )
    if not phones:
        raise file.error(0, "the file holds no alignments", _REMEDY)
    for of_cut in phones.values():
        of_cut.sort()
        for first, second in pairwise(of_cut):
            if second.start_s < first.end_s - _ROUNDING_S:
                raise file.error(second.line, f"this phone overlaps the one on line {first.line}", _REMEDY)
    return Alignments(file, dict(phones), len(symbols))


def _seconds(word: str, file: TextFile, line: int) -> float:
    try:
        seconds = float(word.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise file.error(line, f"{word[:40]!r} is not a time in seconds", _REMEDY)
    return seconds
