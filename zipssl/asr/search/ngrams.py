"""Back-off n-gram models as sorted arrays, and the file from which those are memory-mapped."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from zipssl.errors import UserError
from zipssl.files import atomic_write, check_version

MARKS = UNKNOWN, START, END = "<unk>", "<s>", "</s>"  # the first words of every vocabulary
Ngram = tuple[str, ...]
Respell = Callable[[str], str]
Key = TypeVar("Key", int, np.ndarray)

FORMAT_VERSION = 1
MAGIC = "zipssl n-grams\n"
_COLUMN_TYPES = ("<u8", "<f4", "<f4")
_UNLISTED_LOG_PROB = -10 * math.log(10)  # For a word that a model without <unk> does not know.


class Order(NamedTuple):
    """The n-grams of one length, with natural logs."""

    ngrams: np.ndarray  # In a table, word ids (N, length). In a model, their 64-bit hashes (N,), rising.
    log_probs: np.ndarray
    backoffs: np.ndarray

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In a model: the row of each hash, and whether it is listed there."""
        rows = np.minimum(self.ngrams.searchsorted(keys), len(self.ngrams) - 1)
        return rows, self.ngrams[rows] == keys if len(self.ngrams) else np.zeros(keys.shape, bool)


class NgramModel:
    def __init__(self, words: Sequence[str], orders: Sequence[Order]) -> None:
        self.words, self.orders, self.order = words, orders, len(orders)
        log_probs = orders[0].log_probs
        wanted = extended_key(np.zeros(len(words), np.uint64), np.arange(len(words), dtype=np.uint64))
        rows, is_listed = orders[0].find(wanted)
        listed = np.flatnonzero(is_listed)
        listed = listed[np.argsort(log_probs[rows[listed]], kind="stable")]  # Of equal spellings, the likelier stays.
        spellings = [words[index] for index in listed.tolist()]
        self.unigrams = dict(zip(spellings, log_probs[rows[listed]].tolist(), strict=True))
        self._ids = dict(zip([*MARKS, *spellings], [*range(len(MARKS)), *listed.tolist()], strict=True))

    def word_id(self, word: str) -> int:
        return self._ids[word]

    def log_prob(self, history: Ngram, word: str) -> tuple[float, Ngram]:
        """ln P(word | history), and the history that follows."""
        ngram, backoff = (*history, word if word in self.unigrams else UNKNOWN)[-self.order :], 0.0
        following = ngram[max(len(ngram) - self.order + 1, 0) :]
        ids = [self._ids[each] for each in ngram]
        for first in range(len(ids)):
            if (row := self._find(ids[first:])) is not None:
                return backoff + self.orders[len(ids) - first - 1].log_probs.item(row), following
            if first < len(ids) - 1 and (row := self._find(ids[first:-1])) is not None:
                backoff += self.orders[len(ids) - first - 2].backoffs.item(row)
        return backoff + _UNLISTED_LOG_PROB, following

    def respelled(self, respell: Respell) -> "NgramModel":
        """The model over other spellings. Where two words become one, the likelier word's n-grams stay."""
        words = _respelled(self.words, respell)
        return self if words == self.words else NgramModel(words, self.orders)

    def _find(self, ids: list[int]) -> int | None:
        key, keys = 0, self.orders[len(ids) - 1].ngrams
        for word_id in ids:
            key = extended_key(key, word_id)
        row = int(keys.searchsorted(np.uint64(key)))
        return row if row < len(keys) and keys.item(row) == key else None


@dataclass(frozen=True)
class NgramTable:
    """A model whose n-grams can still be listed, as it is estimated or read from text."""

    words: list[str]
    orders: list[Order]

    def respelled(self, respell: Respell = str) -> NgramModel:
        """The model over other spellings. Where two n-grams become one, the likelier stays."""
        ids: dict[str, int] = {}
        new_ids = np.array([ids.setdefault(word, len(ids)) for word in _respelled(self.words, respell)], np.uint64)
        return NgramModel(list(ids), [_hashed(order, new_ids) for order in self.orders])


def _respelled(words: Iterable[str], respell: Respell) -> list[str]:
    return [word if word in MARKS else respell(word) for word in words]


def extended_key(key: Key, word_id: Key) -> Key:
    """The hash of an n-gram one word longer. A look-up in 50 million meets a false match once in 10^11."""
    key = ((key + word_id + 1) * 0x9E3779B97F4A7C15) & 0xFFFFFFFFFFFFFFFF
    return key ^ (key >> 32)


def _hashed(order: Order, new_ids: np.ndarray) -> Order:
    keys = np.zeros(len(order.ngrams), np.uint64)
    for column in order.ngrams.T:
        keys = extended_key(keys, new_ids[column])
    rows = np.argsort(keys)
    if (np.diff(keys[rows]) == 0).any():  # A look-up finds the first of equal keys.
        rows = np.lexsort((-order.log_probs, keys))
    return Order(keys[rows], order.log_probs[rows], order.backoffs[rows])


def write_model(path: Path, model: NgramModel) -> None:
    """MAGIC, a line of JSON padded to 8 bytes, and then the three columns of each order."""
    counts = [len(order.ngrams) for order in model.orders]
    header = (MAGIC + json.dumps({"format_version": FORMAT_VERSION, "counts": counts, "words": model.words})).encode()
    with atomic_write(path) as file:
        file.write(header + b" " * (-(len(header) + 1) % 8) + b"\n")
        for order in model.orders:
            for column, dtype in zip(order, _COLUMN_TYPES, strict=True):
                file.write(np.ascontiguousarray(column, dtype).data)


def open_model(path: Path) -> NgramModel:
    """Only the vocabulary is read. The rest is paged in as it is looked up."""
    try:
        with open(path, "rb") as file:
            file.seek(len(MAGIC))
            header = json.loads(file.readline())
            check_version(header["format_version"], FORMAT_VERSION, path)
            content = np.asarray(np.memmap(file, mode="r", offset=file.tell()))
        sizes = [count * np.dtype(dtype).itemsize for count in header["counts"] for dtype in _COLUMN_TYPES]
        if sum(sizes) != len(content):
            raise ValueError(f"{len(content):,} bytes of n-grams, for {sum(sizes):,}")
        parts = iter(np.split(content, np.cumsum(sizes)))
        orders = [Order(*(next(parts).view(dtype) for dtype in _COLUMN_TYPES)) for _ in header["counts"]]
        return NgramModel(header["words"], orders)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise UserError(
            f"{path} is damaged ({error}).", "Copy it again, or build it again with `zipssl lm`."
        ) from error
