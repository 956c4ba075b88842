"""How much of the audio a causal encoder sees: its own chunk, and some chunks before it. This imports no torch."""

import random
from collections.abc import Sequence
from typing import NamedTuple, Self

UNLIMITED = -1


class Chunking(NamedTuple):
    """In the front end's frames, as icefall's --chunk-size and --left-context-frames. Chunks start at frame 0."""

    size: int = UNLIMITED
    left_context: int = UNLIMITED

    @classmethod
    def draw(cls, sizes: Sequence[int], left_contexts: Sequence[int], stream: random.Random) -> Self:
        size = stream.choice(sizes)
        return cls(size, UNLIMITED if size == UNLIMITED else stream.choice(left_contexts))

    @classmethod
    def first(cls, sizes: Sequence[int], left_contexts: Sequence[int]) -> Self:
        """The first limited value of each list: the setting of validation, and the default for streaming."""
        size, left_context = (
            next((value for value in values if value != UNLIMITED), UNLIMITED) for values in (sizes, left_contexts)
        )
        return cls(size, UNLIMITED if size == UNLIMITED else left_context)

    @classmethod
    def widest(cls, sizes: Sequence[int], left_contexts: Sequence[int]) -> Self:
        size, left_context = (UNLIMITED if UNLIMITED in values else max(values) for values in (sizes, left_contexts))
        return cls(size, UNLIMITED if size == UNLIMITED else left_context)

    @property
    def past_frames(self) -> int:
        """The left context that is really seen: whole chunks, and at least one."""
        return UNLIMITED if UNLIMITED in self else max(self.left_context // self.size, 1) * self.size

    def describe(self, rate_hz: float) -> str:
        if self.size == UNLIMITED:
            return "whole utterances"
        past = "all" if self.past_frames == UNLIMITED else f"{self.past_frames / rate_hz:g} s"
        return f"chunks of {1000 * self.size / rate_hz:g} ms with {past} of the past"
