"""What a search carries from one chunk of frames to the next. A frame costs the same however many came before it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from zipssl.asr.search.guide import NO_GUIDES, Guides
from zipssl.asr.search.hypothesis import Hypothesis
from zipssl.asr.search.ngrams import extended_key
from zipssl.asr.tokens import BLANK_ID

if TYPE_CHECKING:
    from torch import Tensor


class Emission(NamedTuple):
    """The last token of a sequence, linked to the one before, so that hypotheses share their past."""

    previous: "Emission | None" = None
    token: int = BLANK_ID
    frame: int = -1
    log_prob: float = 0.0
    length: int = 0  # of the sequence; tokens from before a restart do not count
    key: int = 0  # a hash of the sequence

    def then(self, token: int, frame: int, log_prob: float) -> "Emission":
        return Emission(self, token, frame, log_prob, self.length + 1, extended_key(self.key, token))

    def latest(self, count: int) -> list["Emission"]:
        """Up to `count` emissions that end with this one, oldest first."""
        found: list[Emission] = []
        link: Emission | None = self
        while link is not None and len(found) < count:
            found.append(link)
            link = link.previous
        return found[::-1]


@dataclass(slots=True)
class Prefix:
    """The alignments of one token sequence so far."""

    last: Emission
    guide_state: tuple[Hashable, ...] = ()
    guide_score: float = 0.0
    acoustic: float = 0.0
    in_blank: float = 0.0  # CTC splits `acoustic` by whether an alignment ends in a blank
    in_token: float = -math.inf


class SearchState:
    """The search of one stream. Frames count from the stream's start, also after a restart."""

    def __init__(self, guides: Guides, context_size: int, per_token: bool = False) -> None:
        """`per_token` ranks as icefall's transducer does: by log-probability over tokens plus context size."""
        self.guides, self._context_size, self._per_token = guides, context_size, per_token
        self.prefixes = [Prefix(Emission(), guides.start)]
        self.num_frames = self.first_frame = 0

    def best(self, final: bool = False) -> Hypothesis:
        """`final` ends the sentence, for a language model and for a hot word that is only begun."""
        return next(self.ranked(final))

    def ranked(self, final: bool = True) -> Iterator[Hypothesis]:
        for prefix, score in self._ranked(final):
            emissions = prefix.last.latest(prefix.last.length)
            tokens, frames = tuple(each.token for each in emissions), tuple(each.frame for each in emissions)
            yield Hypothesis(tokens, frames, score, tuple(each.log_prob for each in emissions))

    @property
    def trailing_blank_frames(self) -> int:
        return self.num_frames - max(self._leader.last.frame + 1, self.first_frame)

    def restart(self) -> None:
        """Begin a new sentence after `best(final=True)`. Its last tokens remain the head's context."""
        winner, last = self._ranked(final=True)[0][0], None
        for emission in winner.last.latest(self._context_size):
            last = Emission(last, emission.token)
        assert last is not None
        in_blank, in_token = winner.in_blank - winner.acoustic, winner.in_token - winner.acoustic
        self.prefixes = [Prefix(last, self.guides.start, in_blank=in_blank, in_token=in_token)]
        self.first_frame = self.num_frames

    @property
    def _leader(self) -> Prefix:
        return self._ranked(final=False)[0][0]

    def _ranked(self, final: bool) -> list[tuple[Prefix, float]]:
        scored = [
            (each, each.acoustic + each.guide_score + (self.guides.finish(each.guide_state) if final else 0.0))
            for each in self.prefixes
        ]
        size = self._context_size
        return sorted(scored, key=lambda pair: -pair[1] / (pair[0].last.length + size if self._per_token else 1))


class FrameSearch(ABC):
    """A search that takes the encoder's frames in chunks. The result does not depend on how they are cut or batched."""

    @abstractmethod
    def start(self, guides: Guides = NO_GUIDES) -> SearchState: ...

    @abstractmethod
    def advance(self, states: Sequence[SearchState], frames: "Tensor", lengths: "Tensor") -> None:
        """Give each state its row of `frames` (B, T, D), up to its length, which may be 0."""

    def search(self, frames: "Tensor", lengths: "Tensor", guides: Guides = NO_GUIDES) -> list[SearchState]:
        """Whole utterances at once."""
        states = [self.start(guides) for _ in range(len(frames))]
        self.advance(states, frames, lengths)
        return states
