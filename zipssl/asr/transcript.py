"""Recognised text with its word times, and subtitles made from it."""

import codecs
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from zipssl.asr.search.fusion import Fusion, WordSpan
from zipssl.asr.search.hypothesis import Hypothesis
from zipssl.asr.text import is_unspaced
from zipssl.asr.tokens import Tokenizer

_LINE_CHARACTERS = 42  # The usual limits for subtitles: two such lines, for at most seven seconds.
_CUE_DURATION_S = 7.0
_CUE_PAUSE_S = 0.8
_CUE_LINGER_S = 0.4  # A word's last token comes before its sound has ended.
# A grapheme, with the Thai and Lao vowels that are written before and after it, and any consonant stacked under it.
_LETTER = r"\p{Logical_Order_Exception}*(?! )\X(?:(?<=[\u1039\u17d2])(?! )\X|(?=[\u0e30\u0e32\u0e45\u0eb0\u0eb2])\X)*"


@dataclass(frozen=True)
class Word:
    """A word, or one Chinese or Japanese character, from the frame of its first token to the end of its last."""

    word: str
    start: float
    end: float
    confidence: float = 1.0  # from 0 to 1; see `timed_words`


@dataclass(frozen=True)
class Transcript:
    text: str
    words: tuple[Word, ...]  # Empty from the attention head, which has no times.
    duration: float


def timed_words(
    hypothesis: Hypothesis, tokenizer: Tokenizer, frame_s: float, start_s: float, end_s: float, lm: Fusion | None = None
) -> Iterator[Word]:
    """A confidence is the product of the tokens' probabilities.

    With `lm` it is multiplied by that model's, and is per character, since the product would mostly measure length.
    """
    spans, scored = list(_spans(hypothesis, tokenizer)), 0
    lm_log_probs = lm.word_log_probs(hypothesis.tokens, spans) if lm else None
    for word, first, last in spans:
        start, end = start_s + hypothesis.frames[first] * frame_s, start_s + (hypothesis.frames[last] + 1) * frame_s
        log_prob = sum(hypothesis.log_probs[min(scored, first) : last + 1])  # with the mark that starts the word
        if lm_log_probs:
            log_prob = min(0.0, log_prob + next(lm_log_probs)) / (len(word) + 1)
        yield Word(word, round(start, 3), round(min(end, end_s), 3), float(f"{math.exp(log_prob):.4g}"))
        scored = last + 1


def _spans(hypothesis: Hypothesis, tokenizer: Tokenizer) -> Iterator[WordSpan]:
    characters = codecs.getincrementaldecoder("utf-8")(errors="replace")  # A byte token is part of a character.
    spelled = [
        (character, index)
        for index, token in enumerate(hypothesis.tokens[: len(hypothesis.frames)])
        for character in characters.decode(tokenizer.spellings[token])
    ]
    word, first, last = "", 0, 0
    for character, index in [*spelled, (" ", 0)]:
        if word and (character.isspace() or is_unspaced(character) or is_unspaced(word[-1])):
            yield WordSpan(word, first, last)
            word = ""
        if not character.isspace():
            word, first, last = word + character, first if word else index, index


def join_texts(texts: Iterable[str]) -> str:
    """With spaces between, except between two characters of a script that has none."""
    parts: list[str] = []
    for text in filter(None, texts):
        is_spaced = parts and not (is_unspaced(parts[-1][-1]) and is_unspaced(text[0]))
        parts.append(f" {text}" if is_spaced else text)
    return "".join(parts)


def to_srt(words: Sequence[Word], duration_s: float) -> str:
    cues = list(_cues(words))
    limits = [*(cue[0].start for cue in cues[1:]), duration_s]
    blocks = []
    for number, (cue, limit) in enumerate(zip(cues, limits, strict=False), 1):
        start, end = cue[0].start, min(cue[-1].end + _CUE_LINGER_S, limit)
        blocks.append(f"{number}\n{_timestamp(start)} --> {_timestamp(end)}\n" + "\n".join(_lines(cue)) + "\n")
    return "\n".join(blocks)


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        if cue and (
            word.start - cue[-1].end > _CUE_PAUSE_S
            or word.end + _CUE_LINGER_S - cue[0].start > _CUE_DURATION_S
            or len(_lines([*cue, word])) > 2
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _lines(cue: Sequence[Word]) -> list[str]:
    """A word longer than a line, such as a Thai phrase, is broken only between whole letters."""
    import regex  # only subtitles need it

    text = join_texts(word.word for word in cue)
    letters, one_character_each = iter(regex.findall(_LETTER, text)), regex.sub(_LETTER, lambda each: each[0][0], text)
    lines = textwrap.wrap(one_character_each, _LINE_CHARACTERS // 2 if is_unspaced(text[0]) else _LINE_CHARACTERS)
    return ["".join(" " if character == " " else next(letters) for character in line) for line in lines]


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"
