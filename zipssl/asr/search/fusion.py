"""An n-gram model as a score for each next token, whether it is a model of words or of the tokens themselves."""

import math
from pathlib import Path
from typing import Any, Protocol

from zipssl.asr.search.arpa import END, START, UNKNOWN, Ngram, NgramModel, read_arpa
from zipssl.asr.text import WORD_START, Normalisation, is_unspaced
from zipssl.asr.tokens import WORD_START_NAMES, Tokenizer
from zipssl.errors import UserError

# <unk> stands for every unlisted word at once, so any one misspelling is far less likely than the model says.
UNKNOWN_WORD_LOG_PROB = -10.0


class Fusion(Protocol):
    """Scores are already scaled. Those of a sequence's tokens and of its finish add up to the sentence's."""

    start: Any

    def advance(self, state: Any, token: int) -> tuple[Any, float]: ...

    def finish(self, state: Any) -> float: ...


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
    model = model.respelled(normalisation)
    words = model.unigrams.keys() - {START, END, UNKNOWN, ""}
    if not any(tokenizer.unknown_id not in tokenizer.encode(word) for word in words):
        raise UserError(f"The recogniser can spell none of the words in {path}.", "Give a model of the same language.")
    return WordFusion(model, tokenizer, scale, bonus)


class TokenFusion:
    def __init__(self, model: NgramModel, tokenizer: Tokenizer, scale: float, bonus: float) -> None:
        self._model, self._symbols, self._scale, self._bonus = model, tokenizer.symbols, scale, bonus
        self.start: Any = (START,)

    def advance(self, state: Ngram, token: int) -> tuple[Ngram, float]:
        symbol = self._symbols[token]
        if symbol == WORD_START and symbol not in self._model.unigrams:
            return state, 0.0
        if symbol == WORD_START and state == self.start and self._starts_unmarked():
            return state, 0.0
        log_prob, state = self._model.log_prob(state, symbol)
        return state, self._scale * log_prob + self._bonus

    def finish(self, state: Ngram) -> float:
        return self._scale * self._model.log_prob(state, END)[0] if END in self._model.unigrams else 0.0

    def _starts_unmarked(self) -> bool:
        """Most character models have the space between words only, where our tokens also have it before the first."""
        return self._model.log_prob(self.start, WORD_START)[0] < self._model.unigrams[WORD_START]


class WordFusion:
    """Scores a word when it ends. Until then it is charged the best unigram that it could still become.

    Without that advance, a narrow beam fills with hypotheses that put off ending their word.
    A state is the history, the word's UTF-8 so far, and the advance paid.
    """

    def __init__(self, model: NgramModel, tokenizer: Tokenizer, scale: float, bonus: float) -> None:
        self._model, self._spellings, self._scale, self._bonus = model, tokenizer.spellings, scale, bonus
        self._is_whole_word = [is_unspaced(symbol.lstrip(WORD_START)) for symbol in tokenizer.symbols]
        self._hopeless = model.log_prob((), UNKNOWN)[0] + UNKNOWN_WORD_LOG_PROB
        self._best_completion: dict[bytes, float] = {}
        for word, log_prob in model.unigrams.items():
            spelling = word.encode()
            for prefix in (spelling[:end] for end in range(1, len(spelling) + 1)):
                self._best_completion[prefix] = max(log_prob, self._best_completion.get(prefix, -math.inf))
        self.start: Any = ((START,), b"", 0.0)

    def advance(self, state: tuple[Ngram, bytes, float], token: int) -> tuple[tuple[Ngram, bytes, float], float]:
        history, partial, paid = state
        spelling, score = self._spellings[token], -paid
        if self._is_whole_word[token]:
            spelling = b" " + spelling + b" "
        *ended, partial = (partial + spelling).split(b" ")
        for word in ended:
            history, word_score = self._end_word(history, word)
            score += word_score
        paid = self._scale * self._best_completion.get(partial, self._hopeless) if partial else 0.0
        return (history, partial, paid), score + paid

    def finish(self, state: tuple[Ngram, bytes, float]) -> float:
        history, score = self._end_word(state[0], state[1])
        closing = self._model.log_prob(history, END)[0] if END in self._model.unigrams else 0.0
        return score - state[2] + self._scale * closing

    def _end_word(self, history: Ngram, spelling: bytes) -> tuple[Ngram, float]:
        if not spelling:
            return history, 0.0
        word = spelling.decode(errors="replace")
        log_prob, history = self._model.log_prob(history, word)
        if word not in self._model.unigrams:
            log_prob += UNKNOWN_WORD_LOG_PROB
        return history, self._scale * log_prob + self._bonus
