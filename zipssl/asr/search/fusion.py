"""Shallow fusion: each next token's score under an n-gram model of words, or of the tokens themselves."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from zipssl.asr.search.arpa import END, START, UNKNOWN, Ngram, NgramModel, read_arpa
from zipssl.asr.text import WORD_START, Normalisation, is_unspaced, mixed_units
from zipssl.asr.tokens import WORD_START_NAMES, Tokenizer
from zipssl.errors import UserError

# <unk> stands for every unlisted word at once, so any one misspelling is far less likely than the model says.
UNKNOWN_WORD_LOG_PROB = -10.0
_STRAY_SHARE = 0.2  # a model with more entries of a kind that we cannot score is refused


class LmState(NamedTuple):
    history: Ngram = (START,)
    partial: bytes = b""  # the unfinished word, in UTF-8
    look_ahead: float = 0.0  # the score given so far for that word


@dataclass
class Fusion(ABC):
    """The scores of a sequence's tokens and of its finish add up to the sentence's, with scale and bonus applied."""

    model: NgramModel
    tokenizer: Tokenizer
    scale: float
    bonus: float
    start = LmState()

    @abstractmethod
    def units(self, text: str) -> list[str]:
        """The words or tokens of a normalised text, as they are looked up in the model."""

    def unknown_units(self, texts: Iterable[str]) -> tuple[Counter[str], int]:
        """Those that the model does not list, and the number of all."""
        counts = Counter(unit for text in texts for unit in self.units(text))
        return Counter({unit: n for unit, n in counts.items() if unit not in self.model.unigrams}), counts.total()

    @abstractmethod
    def advance(self, state: LmState, token: int) -> tuple[LmState, float]: ...

    def finish(self, state: LmState) -> float:
        return self.scale * self.model.log_prob(state.history, END)[0] if END in self.model.unigrams else 0.0


def read_fusion(path: Path, tokenizer: Tokenizer, normalisation: Normalisation, scale: float, bonus: float) -> Fusion:
    model = read_arpa(path)
    symbols = set(tokenizer.symbols)

    def as_token(word: str) -> str:
        if word in WORD_START_NAMES:
            return WORD_START
        return next((form for form in (word, word.lower(), word.upper()) if form in symbols), word)

    units = {as_token(word) for word in model.unigrams.keys() - {START, END, UNKNOWN}}
    if len(units & symbols) > 0.9 * min(len(units), len(symbols)) and len(units) < 2 * len(symbols):
        return TokenFusion(model.respelled(as_token), tokenizer, scale, bonus)
    if sum(unit.startswith(WORD_START) for unit in units) > _STRAY_SHARE * len(units):
        raise UserError(f"{path} is a model of other tokens than the recogniser's.", "Give one of words, or of these.")
    model = model.respelled(normalisation)
    words = model.unigrams.keys() - {START, END, UNKNOWN, ""}
    if not any(tokenizer.unknown_id not in tokenizer.encode(word) for word in words):
        raise UserError(f"The recogniser can spell none of the words in {path}.", "Give a model of the same language.")
    if sum(len(word) > 1 and is_unspaced(word[0]) for word in words) > _STRAY_SHARE * len(words):
        raise UserError(
            f"{path} is a model of Chinese or Japanese words, but the search scores those scripts by the character.",
            "Build it from text with a space between all such characters.",
        )
    return WordFusion(model, tokenizer, scale, bonus)


class TokenFusion(Fusion):
    def units(self, text: str) -> list[str]:
        symbols = (self.tokenizer.symbols[token] for token in self.tokenizer.encode(text))
        return [symbol for symbol in symbols if symbol != WORD_START]

    def advance(self, state: LmState, token: int) -> tuple[LmState, float]:
        symbol, unigrams = self.tokenizer.symbols[token], self.model.unigrams
        log_prob, history = self.model.log_prob(state.history, symbol)
        # Our tokens mark the start of every word. Most character models mark none, or all but the first.
        if symbol == WORD_START and (symbol not in unigrams or (state == LmState() and log_prob < unigrams[symbol])):
            return state, 0.0
        return LmState(history), self.scale * log_prob + self.bonus


class WordFusion(Fusion):
    """Scores a word when it ends. Until then it has the score of the best unigram that it could still become.

    Without that look-ahead, a narrow beam fills with hypotheses that put off ending their word.
    """

    def __init__(self, model: NgramModel, tokenizer: Tokenizer, scale: float, bonus: float) -> None:
        super().__init__(model, tokenizer, scale, bonus)
        self._is_whole_word = [is_unspaced(symbol.lstrip(WORD_START)) for symbol in tokenizer.symbols]
        self._unknown_log_prob = model.log_prob((), UNKNOWN)[0] + UNKNOWN_WORD_LOG_PROB
        self._best_completion: dict[bytes, float] = {}
        for word, log_prob in model.unigrams.items():
            spelling = word.encode()
            for prefix in (spelling[:end] for end in range(1, len(spelling) + 1)):
                self._best_completion[prefix] = max(log_prob, self._best_completion.get(prefix, -math.inf))

    def units(self, text: str) -> list[str]:
        return mixed_units(text)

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
            log_prob, history = self.model.log_prob(history, word)
            score += self.scale * (log_prob + UNKNOWN_WORD_LOG_PROB * (word not in self.model.unigrams)) + self.bonus
        look_ahead = self.scale * self._best_completion.get(partial, self._unknown_log_prob) if partial else 0.0
        return LmState(history, partial, look_ahead), score + look_ahead
