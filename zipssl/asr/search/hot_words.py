"""Hot words: a bonus for each listed phrase that a hypothesis holds as whole words."""

import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from zipssl.asr.text import Normalisation, is_separating_mark, is_unspaced
from zipssl.asr.tokens import Tokenizer
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.messages import format_count, format_examples, warn

MAX_PHRASE_CHARACTERS = 200
_OWN_SCORE = re.compile(r"(.*?)(?:\s+:\s*|\t)([-+]?[\d.,]+(?:[eE][-+]?\d+)?)\s*")  # sherpa-onnx's " :2.5", or a column
_PHRASAL_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # Thai, Lao, Burmese, Khmer: no word spaces
_REMEDY = "Write one phrase a line. It may end with its own score, as in `New York :2.5`."


class Phrase(NamedTuple):
    text: str
    score: float | None = None  # for each token


def read_phrases(path: Path) -> list[Phrase]:
    if not (phrases := parse_phrases(line for _, line in TextFile(path).lines())):
        raise UserError(f"{path} lists no hot words.", _REMEDY)
    return phrases


def parse_phrases(lines: str | Iterable[str]) -> list[Phrase]:
    """One string is one phrase, or one on each of its lines."""
    if not isinstance(lines, Iterable):
        raise UserError(f"The hot words are {lines!r:.60}.", "Give a list of phrases, or a file as `hotwords_file`.")
    phrases = []
    for line in lines.splitlines() if isinstance(lines, str) else lines:
        if not isinstance(line, str) or len(line) > MAX_PHRASE_CHARACTERS:
            raise UserError(
                f"The hot word {line!r:.60} is not text of at most {MAX_PHRASE_CHARACTERS} characters.", _REMEDY
            )
        if scored := _OWN_SCORE.fullmatch(line):
            phrases.append(Phrase(scored[1], _score(scored[2], line)))
        elif line.strip():
            phrases.append(Phrase(line))
    return phrases


def _score(text: str, line: str) -> float:
    try:
        score = float(text.replace(",", "."))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise UserError(f"The score of the hot word {line!r} is not a number.", _REMEDY)
    return score


class HotWords:
    """A `Guide`. It matches spellings, so it does not matter into which tokens the search divides a word.

    Its state is the longest end of the text that begins a phrase. That much of the bonus is lent, to keep the
    hypothesis in the beam, and is taken back if the phrase breaks off.
    """

    def __init__(
        self, phrases: Iterable[Phrase], tokenizer: Tokenizer, normalisation: Normalisation, score: float
    ) -> None:
        self._space = b" " if any(b" " in spelling for spelling in tokenizer.spellings) else b""
        self._spellings = [_spaced(spelling) if self._space else spelling for spelling in tokenizer.spellings]
        self._bonuses: dict[bytes, float] = {}
        self._loans = {b"": 0.0}
        unspelled = []
        for phrase in phrases:
            text = normalisation(phrase.text)
            if not text or set(tokenizer.lost_characters([text])) - {" "}:
                unspelled.append(phrase.text)
                continue
            per_token = score if phrase.score is None else phrase.score
            self._add(text, [self._spellings[token] for token in tokenizer.encode(text)], per_token)
        if unspelled:
            count = format_count(len(unspelled), "hot word")
            warn(f"the recogniser cannot spell {count}, which cannot be found: {format_examples(unspelled, repr)}")
        self.start = self._append(b"", self._space)[0]

    def _add(self, text: str, spellings: list[bytes], per_token: float) -> None:
        bonus = per_token * sum(not spelling.isspace() for spelling in spellings)
        before, after = (
            b"" if is_unspaced(end) or _PHRASAL_SCRIPT.match(end) else self._space for end in (text[0], text[-1])
        )
        body = b" ".join(b"".join(spellings).split())
        spelling = before + body + after
        self._bonuses[spelling] = max(bonus, self._bonuses.get(spelling, bonus))
        for end in range(1, len(spelling)):
            loan = max(bonus, 0.0) * (end - len(before)) / len(body)
            self._loans[spelling[:end]] = max(loan, self._loans.get(spelling[:end], 0.0))

    def advance(self, state: bytes, token: int) -> tuple[bytes, float]:
        return self._append(state, self._spellings[token])

    def finish(self, state: bytes) -> float:
        state, score = self._append(state, self._space)
        return score - self._loans[state]

    def _append(self, state: bytes, spelling: bytes) -> tuple[bytes, float]:
        score = -self._loans[state]
        for byte in (spelling[at : at + 1] for at in range(len(spelling))):
            if not (byte == b" " and state.endswith(b" ")):
                score += sum(self._bonuses.get(end, 0.0) for end in _ends(state + byte))
                state = next(end for end in _ends(state + byte) if end in self._loans)
        return state, score + self._loans[state]


def _spaced(spelling: bytes) -> bytes:
    """With spaces around punctuation and Chinese and Japanese characters, so that a word beside them is whole."""
    characters = spelling.decode(errors="surrogateescape")
    spaced = (f" {each} " if is_unspaced(each) or is_separating_mark(each) else each for each in characters)
    return "".join(spaced).encode(errors="surrogateescape")


def _ends(text: bytes) -> Iterator[bytes]:
    """Longest first, down to the empty one."""
    return (text[first:] for first in range(len(text) + 1))
