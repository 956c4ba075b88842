"""How long after its end a stream shows a word."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict

import kaldialign
import numpy as np

from zipssl.asr.scoring import GAP
from zipssl.asr.streaming.segments import Segment

TimedWord = tuple[str, float]


class WordDelay(TypedDict):
    """In seconds of audio, without the time to compute."""

    mean: float
    median: float
    percentile_90: float
    words: int
    against: str  # where the words' ends come from


def shown_words(results: Iterable[Segment]) -> Iterator[TimedWord]:
    """Each final word, and the time from which every result had it, whole."""
    since: dict[tuple[str, float], float] = {}
    for segment in results:
        keys = [(word.word, word.start) for word in segment.words]
        since = (since if segment.is_final else {}) | {key: since.get(key, segment.emitted) for key in keys}
        if segment.is_final:  # `since` still has a word that moves on to the next segment
            yield from ((key[0], since[key]) for key in keys)


def delays_s(spoken: Sequence[TimedWord], shown: Sequence[TimedWord]) -> Iterator[float]:
    """For each word that was shown rightly. `spoken` has the words' ends."""
    ends, times = (iter([time_s for _, time_s in words]) for words in (spoken, shown))
    for said, heard in kaldialign.align([word for word, _ in spoken], [word for word, _ in shown], GAP):
        end_s, shown_s = next(ends) if said != GAP else 0.0, next(times) if heard != GAP else 0.0
        if said == heard:
            yield shown_s - end_s


def summarise(delays: Sequence[float], against: str) -> WordDelay | None:
    if not delays:
        return None
    median, high = np.percentile(delays, [50, 90]).tolist()
    return {
        "mean": float(np.mean(delays)),
        "median": median,
        "percentile_90": high,
        "words": len(delays),
        "against": against,
    }
