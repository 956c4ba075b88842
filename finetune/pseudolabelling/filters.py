"""Which of the teacher's transcripts are fit to train on."""

import functools
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from finetune.pseudolabelling.settings import FilterSettings
from finetune.pseudolabelling.shards import Label
from zipssl.asr.text import Normalisation

REASONS = ("unreadable", "empty", "repetition", "script", "speaking_rate", "confidence")
_REPEAT_CHARACTERS = 16  # Speech seldom repeats so long a stretch.
_RARE_SCRIPT_SHARE = 0.002
_MOST_GROUPS, _GROUP_CUTS = 20, 50


def judge(
    labels: Sequence[Label], durations_s: np.ndarray, transcripts: Sequence[str], settings: FilterSettings
) -> np.ndarray:
    """Each cut's reason to be dropped, or "". The cuts rise in length. `transcripts` are real ones, if any."""
    texts = [Normalisation()(label.text or "") for label in labels]
    confidences = np.array([label.confidence for label in labels])
    rates = np.array([count_characters(text) for text in texts]) / durations_s
    reasons = np.full(len(labels), "", object)

    def drop(reason: str, is_bad: Sequence[bool] | np.ndarray) -> None:
        reasons[(reasons == "") & np.asarray(is_bad)] = reason

    drop("unreadable", [label.text is None for label in labels])
    drop("empty", rates == 0)
    drop("repetition", [repeated_share(text) > settings.max_repetition for text in texts])
    usual = _usual_scripts(transcripts, texts)
    drop("script", [not usual.issuperset(map(_script, set(text))) for text in texts])
    if (reasons == "").any():
        median = np.median(rates[reasons == ""])
        drop("speaking_rate", (rates > median * settings.max_rate_ratio) | (rates < median / settings.max_rate_ratio))
    drop("confidence", confidences < settings.min_confidence)
    # A short cut's confidence varies more, so each is ranked among cuts of about its length.
    passed = np.flatnonzero(reasons == "")
    for group in np.array_split(passed, np.clip(len(passed) // _GROUP_CUTS, 1, _MOST_GROUPS)):
        ranked = group[np.argsort(-confidences[group], kind="stable")]
        reasons[ranked[math.ceil(settings.keep_share * len(group)) :]] = "confidence"
    return reasons


def count_characters(normalised: str) -> int:
    return len(normalised) - normalised.count(" ")


def repeated_share(text: str) -> float:
    """Unlike a compression ratio, this does not depend on the script."""
    stretches = [text[first : first + _REPEAT_CHARACTERS] for first in range(len(text) - _REPEAT_CHARACTERS + 1)]
    return 1 - len(set(stretches)) / len(stretches) if stretches else 0.0


def _usual_scripts(transcripts: Iterable[str], heard: Iterable[str]) -> set[str]:
    """Those of the real transcripts. Without any, those that the teacher does not write only by accident."""
    if real := {_script(character) for text in transcripts for character in set(text)}:
        return real | {""}
    counts = Counter(_script(character) for text in heard for character in text)
    return {script for script, count in counts.items() if count >= _RARE_SCRIPT_SHARE * counts.total()} | {""}


@functools.cache
def _script(character: str) -> str:
    """LATIN, CJK, DIGIT and so on; a symbol such as ♪ is its own. Spaces, marks and punctuation suit any."""
    category = unicodedata.category(character)
    return "" if category[0] in "ZMPC" or category == "Lm" else unicodedata.name(character, "?").split()[0]
