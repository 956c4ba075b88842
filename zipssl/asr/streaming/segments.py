"""A stream's results: partial text while someone speaks, and final text at each endpoint."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from zipssl.asr.search.fusion import Fusion
from zipssl.asr.search.hypothesis import Hypothesis
from zipssl.asr.search.state import SearchState
from zipssl.asr.tokens import Tokenizer
from zipssl.asr.transcript import Transcript, Word, join_texts, timed_words
from zipssl.errors import UserError

ENDPOINT_SILENCE_S, LONGEST_SEGMENT_S = 1.2, 20.0  # as in sherpa-onnx


@dataclass(frozen=True)
class Segment:
    """The speech since the last endpoint. Times are in seconds from the start of the stream."""

    text: str
    words: tuple[Word, ...]
    start: float
    end: float
    is_final: bool  # If not, the next result replaces it.
    emitted: float  # how much audio the stream needed before it could give this result


def join_segments(results: Iterable[Segment], duration_s: float) -> Transcript:
    finals = [segment for segment in results if segment.is_final]
    words = tuple(word for segment in finals for word in segment.words)
    return Transcript(join_texts(segment.text for segment in finals), words, duration_s)


@dataclass(frozen=True)
class Endpoints:
    """A segment ends after this long without a token, or at this length. None turns a rule off."""

    silence_s: float | None = ENDPOINT_SILENCE_S
    longest_s: float | None = LONGEST_SEGMENT_S

    def __post_init__(self) -> None:
        for seconds in (self.silence_s, self.longest_s):
            if seconds is not None and not seconds > 0:
                raise UserError(f"An endpoint cannot come after {seconds} s.", "Give a positive time, or None.")


class Segmenter:
    """Reads one stream's search after each step, and restarts it at the endpoints."""

    def __init__(
        self, state: SearchState, tokenizer: Tokenizer, frame_s: float, endpoints: Endpoints, lm: Fusion | None
    ) -> None:
        self._state, self._tokenizer, self._frame_s, self._lm = state, tokenizer, frame_s, lm
        self._silence_frames, self._longest_frames = (
            math.inf if seconds is None else max(round(seconds / frame_s), 1)
            for seconds in (endpoints.silence_s, endpoints.longest_s)
        )
        self._first_frame = 0
        self._carried = Hypothesis()  # the word that was being spoken when the last segment grew too long
        self._shown = ""

    def after_step(self, heard_s: float) -> list[Segment]:
        state = self._state
        if state.trailing_blank_frames >= self._silence_frames:
            return self.end(heard_s)
        finals = self.end(heard_s, True) if state.num_frames - self._first_frame >= self._longest_frames else []
        best = self._best(final=False)
        if (text := self._tokenizer.decode(best.tokens)) == self._shown:
            return finals
        self._shown = text
        return [*finals, self._segment(best, state.num_frames, False, heard_s)]

    def end(self, heard_s: float, is_mid_speech: bool = False) -> list[Segment]:
        """A segment without text is left out, unless it must replace a partial one."""
        best = self._best(final=True)
        count = self._last_word_start(best) if is_mid_speech else len(best.tokens)
        self._carried = _part(best, slice(count, None))
        end_frame = self._carried.frames[0] if self._carried.frames else self._state.num_frames
        segment = self._segment(_part(best, slice(count)), end_frame, True, heard_s)
        is_news = bool(segment.text or self._shown)
        self._state.restart()
        self._first_frame, self._shown = end_frame, ""
        return [segment] if is_news else []

    def _best(self, final: bool) -> Hypothesis:
        old, new = self._carried, self._state.best(final)
        return Hypothesis(old.tokens + new.tokens, old.frames + new.frames, new.score, old.log_probs + new.log_probs)

    def _last_word_start(self, best: Hypothesis) -> int:
        """The index of its token; where there are no spaces, that of the last character, which may be several bytes."""
        first_bytes = list(enumerate(self._tokenizer.spellings[token][:1] for token in best.tokens))[1:]
        words = [index for index, byte in first_bytes if byte == b" "]
        characters = [index for index, byte in first_bytes if not b"\x80" <= byte <= b"\xbf"]
        return (words or characters or [len(best.tokens)])[-1]

    def _segment(self, best: Hypothesis, end_frame: int, is_final: bool, heard_s: float) -> Segment:
        start_s, end_s = self._first_frame * self._frame_s, min(end_frame * self._frame_s, heard_s)
        words = tuple(timed_words(best, self._tokenizer, self._frame_s, 0.0, heard_s, self._lm))
        text = self._tokenizer.decode(best.tokens)
        return Segment(text, words, round(min(start_s, end_s), 3), round(end_s, 3), is_final, round(heard_s, 3))


def _part(hypothesis: Hypothesis, tokens: slice) -> Hypothesis:
    return Hypothesis(hypothesis.tokens[tokens], hypothesis.frames[tokens], 0.0, hypothesis.log_probs[tokens])
