"""Estimating an n-gram model: interpolated modified Kneser-Ney (Chen and Goodman, 1998)."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zipssl.asr.search.ngrams import END, MARKS, START, NgramTable, Order

_START_ID, _END_ID = MARKS.index(START), MARKS.index(END)
_FALLBACK_DISCOUNTS = (0.0, 0.5, 1.0, 1.5)  # for counts of 0, 1, 2 and more


class NumberedText(NamedTuple):
    words: list[str]
    ids: np.ndarray  # of every sentence in turn, each between its marks
    num_sentences: int


class _Counted(NamedTuple):
    """The distinct n-grams of one length. Contexts and suffixes are rows of the length before."""

    ngrams: np.ndarray
    counts: np.ndarray
    contexts: np.ndarray
    suffixes: np.ndarray


def number_words(sentences: Iterable[Sequence[str]]) -> NumberedText:
    numbers, ids, count = {mark: index for index, mark in enumerate(MARKS)}, array("i"), 0
    for sentence in sentences:
        if words := [numbers.setdefault(word, len(numbers)) for word in sentence if word not in (START, END)]:
            ids.extend([_START_ID, *words, _END_ID])
            count += 1
    return NumberedText(list(numbers), np.asarray(ids), count)


def estimate(text: NumberedText, order: int, prune: int = 0) -> NgramTable:
    """N-grams of two or more words that occur at most `prune` times are left out, and their share backs off."""
    levels = list(_count(text, order))
    probs = np.array([1 / (len(text.words) - 1)])  # Below the unigrams, every word but <s> is as likely.
    orders: list[Order] = []
    kept: list[np.ndarray] = []
    for length, level in enumerate(levels, 1):
        counts = level.counts
        if length < len(levels):  # A lower order counts the distinct words that an n-gram follows.
            followed = np.bincount(levels[length].suffixes, minlength=len(counts))
            counts = np.where(level.ngrams[:, 0] == _START_ID, counts, followed)
        kept.append(level.counts > (prune if length > 1 else -1))
        discounted = (counts - _discounts(counts)[np.minimum(counts, 3)]) * kept[-1]
        totals = np.maximum(np.bincount(level.contexts, counts, len(probs)), 1)
        backoffs = 1 - np.bincount(level.contexts, discounted, len(probs)) / totals
        probs = discounted / totals[level.contexts] + backoffs[level.contexts] * probs[level.suffixes]
        if orders:
            orders[-1].backoffs[:] = np.log(backoffs)
        orders.append(Order(level.ngrams, np.log(probs).astype(np.float32), np.zeros(len(probs), np.float32)))
    orders[0].log_probs[_START_ID] = -99 * np.log(10)
    pruned = [Order(*(column[rows] for column in each)) for each, rows in zip(orders, kept, strict=True) if rows.any()]
    return NgramTable(text.words, pruned)


def _count(text: NumberedText, order: int) -> Iterator[_Counted]:
    """Up to `order`, or to the longest sentence."""
    ids, size = text.ids, len(text.words)
    counts, zeros = np.bincount(ids, minlength=size), np.zeros(size, np.int32)
    counts[_START_ID] = 0
    yield (level := _Counted(np.arange(size, dtype=np.int32)[:, None], counts, zeros, zeros))
    rows = ids  # At each place in the text, the row of the n-gram that ends there, or -1.
    for _ in range(1, order):
        places = 1 + np.flatnonzero((rows[:-1] >= 0) & (ids[1:] != _START_ID))
        if not len(places):
            return
        keys, inverse, counts = np.unique(
            rows[places - 1].astype(np.int64) * size + ids[places], return_inverse=True, return_counts=True
        )
        contexts, words = (part.astype(np.int32) for part in np.divmod(keys, size))
        suffixes, longer_rows = np.empty(len(keys), np.int32), np.full(len(ids), -1, np.int32)
        suffixes[inverse], longer_rows[places] = rows[places], inverse
        yield (level := _Counted(np.column_stack([level.ngrams[contexts], words]), counts, contexts, suffixes))
        rows = longer_rows


def _discounts(counts: np.ndarray) -> np.ndarray:
    """The estimate needs n-grams of each count up to 4, which small or repetitive text lacks."""
    seen, times = np.bincount(np.minimum(counts, 5), minlength=6)[1:5], np.arange(1, 4)
    if seen.all():
        discounts = times - (times + 1) * seen[0] / (seen[0] + 2 * seen[1]) * seen[1:] / seen[:-1]
        if (discounts > 0).all():
            return np.array([0.0, *discounts])
    return np.array(_FALLBACK_DISCOUNTS)
