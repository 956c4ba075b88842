"""Reading phone alignments from a CTM file."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.data.ctm import ctm_lines, ctm_remedy
from zipssl.data.cut import hash_text
from zipssl.data.text_files import TextFile
from zipssl.messages import format_count, warn

_REMEDY = ctm_remedy("PHONE")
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
        """The aligned rows of each of these splits. Fails if the alignments are of other audio."""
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
            raise self.file.error(
                0, cause, f"Use the ids of the cuts, such as {next(iter(corpora.values())).cut_id(0)}"
            )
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
    for line in ctm_lines(file, "PHONE"):
        symbol = symbols.setdefault(line.symbol, len(symbols))
        phones[line.cut_id].append(Phone(line.start_s, line.end_s, symbol, line.number))
    for of_cut in phones.values():
        of_cut.sort()
        for first, second in pairwise(of_cut):
            if second.start_s < first.end_s - _ROUNDING_S:
                raise file.error(second.line, f"this phone overlaps the one on line {first.line}", _REMEDY)
    return Alignments(file, dict(phones), len(symbols))
