"""Back-off n-gram language models in the ARPA format."""

import gzip
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import dropwhile, islice, takewhile
from pathlib import Path

import numpy as np

from zipssl.asr.search.ngrams import MARKS, UNKNOWN, NgramTable, Order
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.files import atomic_write
from zipssl.messages import format_count

_LOG_10 = math.log(10)
_LOWEST_LOG10 = -99.0  # ARPA's own stand-in for log 0.
_LINES_AT_ONCE = 1 << 16
_COUNT = re.compile(r"ngram\s+(\d+)\s*=\s*(\d+)", re.IGNORECASE)
_SECTION = re.compile(r"\\(\d+)-grams:", re.IGNORECASE)
_KENLM_BINARY_START = "mmap lm "
_REMEDY = "Give a model that `zipssl lm` built, or an ARPA text file, plain or gzipped."


def is_arpa(path: Path) -> bool:
    head = TextFile(path).head()
    return head.startswith(_KENLM_BINARY_START) or bool(re.search(r"^\W*\\data\\\s+ngram", head, re.I | re.M))


def read_arpa(path: Path) -> NgramTable:
    declared: dict[int, int] = {}
    numbers = {mark: index for index, mark in enumerate(MARKS)}
    ids: defaultdict[int, array[int]] = defaultdict(lambda: array("i"))
    log10s: defaultdict[int, array[float]] = defaultdict(lambda: array("f"))  # each probability, then its back-off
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
            ids[order].extend([numbers.setdefault(word, len(numbers)) for word in parsed[0]])
            log10s[order].extend(parsed[1])
        elif not line.startswith("#"):
            wanted = f"a log10 probability, {format_count(order, 'word')} and a back-off" if order else "ngram N=COUNT"
            raise UserError(f"{path}:{number} reads {line[:80]!r}, which is not {wanted}.", _REMEDY)
    for order in sorted({1, *declared, *ids}):
        if (found := len(ids[order]) // max(order, 1)) != declared.get(order) or not ids[1]:
            raise UserError(
                f"{path} declares {declared.get(order, 0)} {order}-grams and lists {found}.",
                "If it was cut short, copy it again; if it was edited, correct the count under \\data\\.",
            )
    orders = []
    for order in range(1, 1 + max(order for order in ids if ids[order])):
        logs = np.maximum(np.asarray(log10s.pop(order, array("f"))), _LOWEST_LOG10).reshape(-1, 2) * _LOG_10
        orders.append(Order(np.asarray(ids[order]).reshape(-1, order), *logs.T))
    return NgramTable(list(numbers), orders)


def read_arpa_words(path: Path) -> list[str]:
    """Those of the unigrams, without reading on or checking the file."""
    lines = (line for _, line in TextFile(path).lines())
    section = islice(dropwhile(lambda line: not _SECTION.fullmatch(line.strip()), lines), 1, None)
    entries = (_parse_entry(line, 1) for line in takewhile(lambda line: not line.lstrip().startswith("\\"), section))
    return [entry[0][0] for entry in entries if entry]


def _parse_entry(line: str, order: int) -> tuple[list[str], tuple[float, float]] | None:
    # Tools split on ASCII spaces only, so a word may hold, or be, a no-break or ideographic space, even the last.
    for text in (line.strip(), line):
        if len(fields := [*filter(None, text.replace("\t", " ").split(" "))]) in (order + 1, order + 2):
            break
    else:
        return None
    try:
        log_prob, backoff = float(fields[0]), float(fields[order + 1]) if len(fields) == order + 2 else 0.0
    except ValueError:
        return None
    if not (log_prob < 1e-3 and backoff < math.inf):
        return None
    return [UNKNOWN if word == "<UNK>" else word for word in fields[1 : order + 1]], (log_prob, backoff)


def write_arpa(path: Path, table: NgramTable) -> None:
    with atomic_write(path) as file:
        for text in _arpa_parts(table):
            file.write(gzip.compress(text.encode(), 3, mtime=0) if path.suffix.lower() == ".gz" else text.encode())


def _arpa_parts(table: NgramTable) -> Iterator[str]:
    words, orders = np.array(table.words, object), list(enumerate(table.orders, 1))
    yield "\\data\\\n" + "".join(f"ngram {length}={len(order.ngrams)}\n" for length, order in orders)
    for length, order in orders:
        yield f"\n\\{length}-grams:\n"
        form = "{:.7g}\t{}\t{:.7g}\n" if length < len(orders) else "{:.7g}\t{}\n"
        for first in range(0, len(order.ngrams), _LINES_AT_ONCE):
            ids, log_probs, backoffs = (column[first : first + _LINES_AT_ONCE] for column in order)
            ngrams = map(" ".join, words[ids].tolist())
            yield "".join(map(form.format, (log_probs / _LOG_10).tolist(), ngrams, (backoffs / _LOG_10).tolist()))
    yield "\n\\end\\\n"
