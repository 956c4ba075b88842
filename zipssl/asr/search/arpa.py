"""Back-off n-gram language models in the ARPA format."""

import math
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.messages import format_count

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
Ngram = tuple[str, ...]
Entry = tuple[float, float]  # Natural logs of the probability and the back-off weight.

_LOG_10 = math.log(10)
_LOWEST_LOG10 = -99.0  # ARPA's own stand-in for log 0.
_UNLISTED_LOG_PROB = -10 * _LOG_10  # For a word that a model without <unk> does not know.
_COUNT = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)", re.IGNORECASE)
_SECTION = re.compile(r"\\(\d+)-grams:", re.IGNORECASE)
_KENLM_BINARY_START = "mmap lm "
_REMEDY = "Give an ARPA text file, plain or gzipped, as KenLM's lmplz or SRILM writes it."


class NgramModel:
    def __init__(self, entries: dict[Ngram, Entry]) -> None:
        self._entries = entries
        self.order = max(map(len, entries))
        self.unigrams = {ngram[0]: entry[0] for ngram, entry in entries.items() if len(ngram) == 1}

    def log_prob(self, history: Ngram, word: str) -> tuple[float, Ngram]:
        """ln P(word | history), and the history that follows."""
        word = word if word in self.unigrams else UNKNOWN
        ngram, backoff = (*history, word), 0.0
        following = ngram[max(len(ngram) - self.order + 1, 0) :]
        for first in range(len(ngram)):
            if entry := self._entries.get(ngram[first:]):
                return backoff + entry[0], following
            backoff += self._entries.get(ngram[first:-1], (0.0, 0.0))[1]
        return backoff + _UNLISTED_LOG_PROB, following

    def respelled(self, respell: Callable[[str], str]) -> "NgramModel":
        """The model over other spellings. Where two n-grams become one, the likelier stays."""
        spelling = {word: word if word in (START, END, UNKNOWN) else respell(word) for word in self.unigrams}
        if all(old == new for old, new in spelling.items()):
            return self
        entries: dict[Ngram, Entry] = {}
        for ngram, entry in self._entries.items():
            respelled = tuple(spelling.get(word, word) for word in ngram)
            entries[respelled] = max(entry, entries.get(respelled, entry))
        return NgramModel(entries)


def read_arpa(path: Path) -> NgramModel:
    declared: dict[int, int] = {}
    found: Counter[int] = Counter()
    entries: dict[Ngram, Entry] = {}
    if TextFile(path).head().startswith(_KENLM_BINARY_START):
        raise UserError(f"{path} is in KenLM's binary format.", "Give the ARPA file that it was built from.")
    lines = TextFile(path).lines()
    if not any(line.strip().lower() == "\\data\\" for _, line in lines):  # Anything may come before it.
        raise UserError(f"{path} has no \\data\\ line.", _REMEDY)
    order = 0
    for number, whole_line in lines:
        line = whole_line.strip()
        if line.lower() == "\\end\\":
            break
        if section := _SECTION.fullmatch(line):
            order = int(section[1])
        elif not order and (count := _COUNT.fullmatch(line)):
            declared[int(count[1])] = int(count[2])
        elif order and (parsed := _parse_entry(whole_line, order)):
            entries[parsed[0]] = parsed[1]
            found[order] += 1
        elif not line.startswith("#"):
            wanted = f"a log10 probability, {format_count(order, 'word')} and a back-off" if order else "ngram N=COUNT"
            raise UserError(f"{path}:{number} reads {line[:80]!r}, which is not {wanted}.", _REMEDY)
    for order in sorted({1, *declared, *found}):
        if found[order] != declared.get(order) or not found[1]:
            raise UserError(
                f"{path} declares {declared.get(order, 0)} {order}-grams and lists {found[order]}.",
                "If it was cut short, copy it again; if it was edited, correct the count under \\data\\.",
            )
    return NgramModel(entries)


def _parse_entry(line: str, order: int) -> tuple[Ngram, Entry] | None:
    fields = line.split()
    if len(fields) not in (order + 1, order + 2):
        # Tools split on ASCII spaces only, so a word may hold, or be, a no-break or ideographic space.
        fields = re.split(r"[ \t]+", line.strip(" \t"))
    try:
        log_prob, backoff = float(fields[0]), float(fields[order + 1]) if len(fields) == order + 2 else 0.0
    except ValueError:
        return None
    if len(fields) not in (order + 1, order + 2) or not (log_prob < 1e-3 and backoff < math.inf):
        return None
    words = tuple(UNKNOWN if word == "<UNK>" else sys.intern(word) for word in fields[1 : order + 1])
    return words, (max(log_prob, _LOWEST_LOG10) * _LOG_10, max(backoff, _LOWEST_LOG10) * _LOG_10)
