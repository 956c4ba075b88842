"""Reading phone alignments from a CTM file."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.data.cut import hash_text
from zipssl.data.text_files import TextFile
from zipssl.messages import format_count, warn

_REMEDY = "Give lines of `CUT_ID CHANNEL START DURATION PHONE`, with times in seconds from the start of the cut"
_ROUNDING_S = 0.021  # neighbours may overlap by this much, since starts and durations are rounded separately
_PAST_END_S = 0.1  # the last phone may end this long after its cut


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

    def find_rows(self, corpora: dict[str, Corpus]) -> dict[str, NDArray[np.intp]]:
        """The aligned rows of each split. Fails if the alignments are of other audio."""
        hashes = np.array([hash_text(cut_id) for cut_id in self.phones], dtype=np.uint64)
        rows = {split: np.flatnonzero(np.isin(corpus.id_hashes, hashes)) for split, corpus in corpora.items()}
        for split, corpus in corpora.items():
            for row in rows[split].tolist():
                cut_id, duration_s = corpus.cut_id(row), corpus.num_samples[row] / SAMPLE_RATE
                if (last := self.phones[cut_id][-1]).end_s > duration_s + _PAST_END_S:
                    cause = f"this phone ends at {last.end_s:g} s, but cut {cut_id} lasts {duration_s:.2f} s"
                    raise self.file.error(last.line, cause, _REMEDY)
        num_found = sum(map(len, rows.values()))
        if not num_found:
            cause = f"none of its ids, such as {next(iter(self.phones))}, is that of a train or dev cut"
            raise self.file.error(0, cause, f"Use the ids of the cuts, such as {corpora['train'].cut_id(0)}")
        if num_found < len(hashes):
            warn(f"no cut matches {len(hashes) - num_found:,} of {format_count(len(hashes), 'id')} in {self.file.path}")
        return rows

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
            raise file.error(line, f"this line has {format_count(len(fields), 'field')}, and needs 5", _REMEDY)
        start_s, duration_s = (_seconds(word, file, line) for word in fields[2:4])
        symbol = symbols.setdefault(fields[4], len(symbols))
        phones[fields[0]].append(Phone(start_s, start_s + duration_s, symbol, line))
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
