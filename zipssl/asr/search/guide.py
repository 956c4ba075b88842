"""Scores from outside the acoustic model, which steer a beam search: a language model's, and hot words'."""

import functools
from collections.abc import Hashable
from typing import Protocol, TypeVar, cast

State = TypeVar("State", bound=Hashable)

# A guide can favour an unlikely token, so more are tried: this many, within this margin of the best.
GUIDED_CANDIDATES = 16
GUIDED_MARGIN = 12.0
_CACHED_STEPS = 50_000


class Guide(Protocol[State]):
    """The scores of a sequence's tokens and of its finish add up to the sequence's."""

    @property
    def start(self) -> State: ...

    def advance(self, state: State, token: int) -> tuple[State, float]: ...

    def finish(self, state: State) -> float: ...


class Guides:
    """The sum of any number of guides. A beam tries the same steps at frame after frame, so they are cached."""

    def __init__(self, *guides: object) -> None:
        self.members = [cast(Guide[Hashable], guide) for guide in guides if guide is not None]
        self.start = tuple(guide.start for guide in self.members)
        self.advance = functools.lru_cache(_CACHED_STEPS)(functools.partial(_advance, self.members))

    def __bool__(self) -> bool:
        return bool(self.members)

    def finish(self, states: tuple[Hashable, ...]) -> float:
        return sum(guide.finish(state) for guide, state in zip(self.members, states, strict=True))


def _advance(
    guides: list[Guide[Hashable]], states: tuple[Hashable, ...], token: int
) -> tuple[tuple[Hashable, ...], float]:
    steps = [guide.advance(state, token) for guide, state in zip(guides, states, strict=True)]
    return tuple(state for state, _ in steps), sum(score for _, score in steps)


NO_GUIDES = Guides()
