"""An n-gram model of tokens as a table, which scores every next token of many hypotheses in one look-up."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from zipssl.asr.search.ngrams import START, UNKNOWN, Ngram, NgramModel, extended_key

MOST_TABLE_TOKENS = 128  # With more, most cells are never read.
TABLE_BEAM_SIZE = 32  # costs about as much as the encoder of a small model
_EMPTY_CONTEXT, START_CONTEXT = 0, 1
_UNSEEN = -1
_MOST_CELLS = 2**24  # of 12 bytes


class TokenTable:
    """A row for each context, which is the longest end of a history that the model lists.

    Rows are added as a search reaches them, so the model may be of any size.
    """

    def __init__(self, model: NgramModel, symbols: Sequence[str]) -> None:
        self._model, self._symbols = model, [each if each in model.unigrams else UNKNOWN for each in symbols]
        self._tokens = {symbol: token for token, symbol in enumerate(self._symbols)}
        self._word_ids = np.array([model.word_id(each) for each in self._symbols], np.uint64)
        self._lock, width = threading.Lock(), len(symbols)
        links = [(name, np.int32) for name in ("length", "shorter", "parent", "token")]
        cells = [("log_probs", np.float64, (width,)), ("following", np.int32, (width,))]
        self._rows = np.zeros(START_CONTEXT + 1, np.dtype([("key", np.uint64), *cells, *links], align=True))
        self._count = START_CONTEXT + 1
        for context, history in ((_EMPTY_CONTEXT, ()), (START_CONTEXT, (START,))):
            self._rows["log_probs"][context] = [model.log_prob(history, each)[0] for each in self._symbols]
        self._rows["key"][START_CONTEXT], self._rows["length"][START_CONTEXT] = extended_key(0, model.word_id(START)), 1
        self._rows["following"] = _UNSEEN

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Contexts hold only inside this. It admits one thread at a time, and first forgets a table grown too large."""
        with self._lock:
            if self._count * len(self._symbols) > _MOST_CELLS:
                self._count = START_CONTEXT + 1
                self._rows["following"][: self._count] = _UNSEEN
            yield

    def log_probs(self, contexts: np.ndarray) -> np.ndarray:
        """(...) -> (..., vocabulary)"""
        return self._rows["log_probs"][contexts]

    def following(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """The context after each token. All three are (N,)."""
        found = self._rows["following"][contexts, tokens]
        if len(unseen := np.flatnonzero(found == _UNSEEN)):
            width = len(self._symbols)
            self._add(*np.divmod(np.unique(contexts[unseen].astype(np.int64) * width + tokens[unseen]), width))
            found[unseen] = self._rows["following"][contexts[unseen], tokens[unseen]]
        return found

    def contexts_of(self, histories: Sequence[Ngram]) -> np.ndarray:
        contexts = np.array([START_CONTEXT if history[:1] == (START,) else _EMPTY_CONTEXT for history in histories])
        left = [[self._tokens[each] for each in history if each != START] for history in histories]
        for place in range(max(map(len, left))):
            rows = [row for row, tokens in enumerate(left) if place < len(tokens)]
            contexts[rows] = self.following(contexts[rows], np.array([left[row][place] for row in rows]))
        return contexts

    def history_of(self, context: int) -> Ngram:
        if context <= START_CONTEXT:
            return (START,) * (context == START_CONTEXT)
        return (*self.history_of(self._rows["parent"].item(context)), self._symbols[self._rows["token"].item(context)])

    def _add(self, contexts: np.ndarray, tokens: np.ndarray) -> None:
        """The pairs are distinct, and `following` has none of them yet."""
        shorter, has_history = np.full(len(contexts), _EMPTY_CONTEXT), contexts != _EMPTY_CONTEXT
        shorter[has_history] = self.following(self._rows["shorter"][contexts[has_history]], tokens[has_history])
        # One pair may be the shorter form of another, so the call above may have added it.
        is_new = self._rows["following"][contexts, tokens] == _UNSEEN
        contexts, tokens, shorter = contexts[is_new], tokens[is_new], shorter[is_new]
        self._rows["following"][contexts, tokens] = shorter
        keys = extended_key(self._rows["key"][contexts], self._word_ids[tokens])
        lengths = self._rows["length"][contexts] + 1
        for length in np.unique(lengths[lengths < self._model.order]).tolist():
            pairs = np.flatnonzero(lengths == length)
            places, is_listed = self._model.orders[length - 1].find(keys[pairs])
            pairs, backoffs = pairs[is_listed], self._model.orders[length - 1].backoffs[places[is_listed]]
            new = self._append(len(pairs))
            self._rows["following"][contexts[pairs], tokens[pairs]] = np.arange(self._count - len(new), self._count)
            new["key"], new["length"], new["following"] = keys[pairs], length, _UNSEEN
            new["shorter"], new["parent"], new["token"] = shorter[pairs], contexts[pairs], tokens[pairs]
            log_probs, longer = self.log_probs(shorter[pairs]) + backoffs[:, None], self._model.orders[length]
            places, is_listed = longer.find(extended_key(keys[pairs, None], self._word_ids))
            log_probs[is_listed] = longer.log_probs[places[is_listed]]
            new["log_probs"] = log_probs

    def _append(self, count: int) -> np.ndarray:
        self._count += count
        if self._count > len(self._rows):
            self._rows = np.concatenate([self._rows, np.zeros(self._count, self._rows.dtype)], dtype=self._rows.dtype)
        return self._rows[self._count - count : self._count]
