"""Shallow fusion: each next token's score under an n-gram model of words, or of the tokens themselves."""

import bisect
import copy
import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np

from zipssl.asr.search.arpa import read_arpa, read_arpa_words
from zipssl.asr.search.ngrams import END, MAGIC, MARKS, START, UNKNOWN, Ngram, NgramModel, NgramTable, open_model
from zipssl.asr.search.token_table import START_CONTEXT, TokenTable
from zipssl.asr.text import WORD_START, Normalisation, is_unspaced, mixed_units
from zipssl.asr.tokens import WORD_START_NAMES, Tokenizer
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.messages import say

# <unk> stands for every unlisted word at once, so any one misspelling is far less likely than the model says.
UNKNOWN_WORD_LOG_PROB = -10.0
_STRAY_SHARE = 0.2  # a model with more entries of a kind that we cannot score is refused
_LARGE_ARPA_BYTES = 30_000_000
_CACHED_LOOK_UPS = 100_000
Flags = TypeVar("Flags", bool, np.ndarray)


class LmState(NamedTuple):
    history: Ngram = (START,)
    partial: bytes = b""  # the unfinished word, in UTF-8
    look_ahead: float = 0.0  # the score given so far for that word


class WordSpan(NamedTuple):
    word: str
    first: int  # the index of the token that holds its first character
    last: int


@dataclass
class Fusion(ABC):
    """A `Guide`, whose scores add up to the sentence's, with scale and bonus applied."""

    model: NgramModel
    tokenizer: Tokenizer
    scale: float
    bonus: float
    start = LmState()

    def __post_init__(self) -> None:
        self._log_prob = functools.lru_cache(_CACHED_LOOK_UPS)(self.model.log_prob)

    def reweighted(self, scale: float, bonus: float) -> Self:
        other = copy.copy(self)
        other.scale, other.bonus = scale, bonus
        return other

    @abstractmethod
    def units(self, text: str) -> list[str]:
        """The words or tokens of a normalised text, as they are looked up in the model."""

    def unknown_units(self, texts: Iterable[str]) -> tuple[Counter[str], int]:
        """Those that the model does not list, and the number of all."""
        counts = Counter(unit for text in texts for unit in self.units(text))
        return Counter({unit: n for unit, n in counts.items() if unit not in self.model.unigrams}), counts.total()

    @abstractmethod
    def word_log_probs(self, tokens: Sequence[int], spans: Sequence[WordSpan]) -> Iterator[float]:
        """For each word of a hypothesis, without scale or bonus."""

    @abstractmethod
    def advance(self, state: LmState, token: int) -> tuple[LmState, float]: ...

    def finish(self, state: LmState) -> float:
        return self.scale * self._log_prob(state.history, END)[0] if END in self.model.unigrams else 0.0


def _read_ngrams(path: Path) -> NgramModel | NgramTable:
    if TextFile(path).head().startswith(MAGIC):
        return open_model(path)
    if path.stat().st_size > _LARGE_ARPA_BYTES:
        say(f"reading {path}; after `zipssl lm {path} --out FILE`, FILE opens in seconds")
    return read_arpa(path)


def _as_token(symbols: set[str], word: str) -> str:
    if word in WORD_START_NAMES:
        return WORD_START
    return next((form for form in (word, word.lower(), word.upper()) if form in symbols), word)


def _units(words: Iterable[str], symbols: set[str]) -> set[str]:
    return {_as_token(symbols, word) for word in words if word not in MARKS}


def _are_tokens(units: set[str], symbols: set[str]) -> bool:
    return len(units & symbols) > 0.9 * min(len(units), len(symbols)) and len(units) < 2 * len(symbols)


def is_model_of_tokens(path: Path, tokenizer: Tokenizer) -> bool:
    """Whether `read_fusion` would give a `TokenFusion`. Only the vocabulary is read."""
    words = open_model(path).words if TextFile(path).head().startswith(MAGIC) else read_arpa_words(path)
    symbols = set(tokenizer.symbols)
    return _are_tokens(_units(words, symbols), symbols)


def read_fusion(path: Path, tokenizer: Tokenizer, normalisation: Normalisation, scale: float, bonus: float) -> Fusion:
    ngrams, symbols = _read_ngrams(path), set(tokenizer.symbols)
    if _are_tokens(units := _units(ngrams.words, symbols), symbols):
        return TokenFusion(ngrams.respelled(functools.partial(_as_token, symbols)), tokenizer, scale, bonus)
    if sum(unit.startswith(WORD_START) for unit in units) > _STRAY_SHARE * len(units):
        raise UserError(f"{path} is a model of other tokens than the recogniser's.", "Give one of words, or of these.")
    model = ngrams.respelled(normalisation)
    words = model.unigrams.keys() - {*MARKS, ""}
    if not any(tokenizer.unknown_id not in tokenizer.encode(word) for word in words):
        raise UserError(f"The recogniser can spell none of the words in {path}.", "Give a model of the same language.")
    if sum(len(word) > 1 and is_unspaced(word[0]) for word in words) > _STRAY_SHARE * len(words):
        raise UserError(
            f"{path} is a model of Chinese or Japanese words, but the search scores those scripts by the character.",
            "Build it from text with a space between all such characters.",
        )
    return WordFusion(model, tokenizer, scale, bonus)


class TokenFusion(Fusion):
    def __init__(self, model: NgramModel, tokenizer: Tokenizer, scale: float, bonus: float) -> None:
        super().__init__(model, tokenizer, scale, bonus)
        self.table = TokenTable(model, tokenizer.symbols)
        # Our tokens mark the start of every word. Most character models mark none, or all but the first.
        self._word_start = tokenizer.symbols.index(WORD_START) if WORD_START in tokenizer.symbols else None
        self._skips_every_start = WORD_START not in model.unigrams
        first_log_prob = model.log_prob(self.start.history, WORD_START)[0]
        self._skips_first_start = self._skips_every_start or first_log_prob < model.unigrams[WORD_START]

    def units(self, text: str) -> list[str]:
        symbols = (self.tokenizer.symbols[token] for token in self.tokenizer.encode(text))
        return [symbol for symbol in symbols if symbol != WORD_START]

    def advance(self, state: LmState, token: int) -> tuple[LmState, float]:
        if token == self._word_start and self._skips_start(state == self.start):
            return state, 0.0
        log_prob, history = self._log_prob(state.history, self.tokenizer.symbols[token])
        return LmState(history), self.scale * log_prob + self.bonus

    def word_log_probs(self, tokens: Sequence[int], spans: Sequence[WordSpan]) -> Iterator[float]:
        """A mark counts for the word that it ends, as only then does a part of a word show as unlikely."""
        plain, state, log_probs = self.reweighted(1, 0), self.start, []
        for token in tokens:
            state, log_prob = plain.advance(state, token)
            log_probs.append(log_prob)
        for _, first, last in spans:
            is_marked = last + 1 < len(tokens) and tokens[last + 1] == self._word_start
            yield sum(log_probs[first : last + 1 + is_marked])

    def scores_after(self, contexts: np.ndarray) -> np.ndarray:
        """The scores of `advance`, for contexts of `table` (...) and every token: (..., vocabulary)."""
        scores = self.scale * self.table.log_probs(contexts) + self.bonus
        if self._word_start is not None and self._skips_first_start:
            scores[self._skips_start(contexts == START_CONTEXT), self._word_start] = 0.0
        return scores

    def contexts_after(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        is_skipped = (tokens == self._word_start) & self._skips_start(contexts == START_CONTEXT)
        return np.where(is_skipped, contexts, self.table.following(contexts, tokens))

    def _skips_start(self, is_first: Flags) -> Flags:
        return (is_first & self._skips_first_start) | self._skips_every_start


class WordFusion(Fusion):
    """Scores a word when it ends. Until then it has the score of the best unigram that it could still become.

    Without that look-ahead, a narrow beam fills with hypotheses that put off ending their word.
    """

    def __init__(self, model: NgramModel, tokenizer: Tokenizer, scale: float, bonus: float) -> None:
        super().__init__(model, tokenizer, scale, bonus)
        self._is_whole_word = [is_unspaced(symbol.lstrip(WORD_START)) for symbol in tokenizer.symbols]
        self._unknown_log_prob = model.log_prob((), UNKNOWN)[0] + UNKNOWN_WORD_LOG_PROB
        words = sorted(model.unigrams)  # Code points sort as their UTF-8 does.
        self._spellings = [word.encode() for word in words]
        self._unigram_log_probs = np.array([model.unigrams[word] for word in words])
        self._best_completion = functools.lru_cache(_CACHED_LOOK_UPS)(self._find_best_completion)

    def _find_best_completion(self, partial: bytes) -> float:
        first, end = (bisect.bisect_left(self._spellings, each) for each in (partial, partial + b"\xff"))
        return float(self._unigram_log_probs[first:end].max()) if first < end else self._unknown_log_prob

    def units(self, text: str) -> list[str]:
        return mixed_units(text)

    def word_log_probs(self, tokens: Sequence[int], spans: Sequence[WordSpan]) -> Iterator[float]:
        history = self.start.history
        for span in spans:
            log_prob, history = self._word_log_prob(history, span.word)
            yield log_prob

    def _word_log_prob(self, history: Ngram, word: str) -> tuple[float, Ngram]:
        log_prob, history = self._log_prob(history, word)
        return log_prob + UNKNOWN_WORD_LOG_PROB * (word not in self.model.unigrams), history

    def advance(self, state: LmState, token: int) -> tuple[LmState, float]:
        spelling = self.tokenizer.spellings[token]
        return self._append(state, b" " + spelling + b" " if self._is_whole_word[token] else spelling)

    def finish(self, state: LmState) -> float:
        state, score = self._append(state, b" ")
        return score + super().finish(state)

    def _append(self, state: LmState, spelling: bytes) -> tuple[LmState, float]:
        history, score = state.history, -state.look_ahead
        *ended, partial = (state.partial + spelling).split(b" ")
        for word in (each.decode(errors="replace") for each in ended if each):
            log_prob, history = self._word_log_prob(history, word)
            score += self.scale * log_prob + self.bonus
        look_ahead = self.scale * self._best_completion(partial) if partial else 0.0
        return LmState(history, partial, look_ahead), score + look_ahead
