"""Word, character and mixed error rates, with bootstrap intervals and aligned errors."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict, cast

import kaldialign
import numpy as np

from zipssl.asr.text import mixed_units

UNITS: dict[str, Callable[[str], list[str]]] = {
    "wer": str.split,
    "cer": lambda text: list("".join(text.split())),  # Without spaces, as icefall counts.
    "mer": mixed_units,
}
COUNTS = ("substitutions", "deletions", "insertions", "reference_length")
BOOTSTRAP_SAMPLES = 1000
_MER_WEIGHT = 0.1
GAP = ""  # No unit is empty, so this cannot be mistaken for one.


class RateDetails(TypedDict):
    interval: list[float]
    substitutions: int
    deletions: int
    insertions: int
    reference_length: int


class Scores(TypedDict):
    wer: float  # each in percent
    cer: float
    mer: float
    wer_details: RateDetails
    cer_details: RateDetails
    mer_details: RateDetails


class ErrorsByConfidence(TypedDict):
    least_confident_fifth: float  # the percentage of those words that are wrong
    rest: float


def error_to_minimise(cer: float, mer: float) -> float:
    """For choosing between searches or models. Where most words are wrong, MER alone would favour writing few."""
    return cer + _MER_WEIGHT * mer


def count_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> tuple[int, int, int, int]:
    """The counts, in the order of COUNTS."""
    if not reference:
        return 0, 0, len(hypothesis), 0
    edits = kaldialign.edit_distance(reference, hypothesis)
    return edits["sub"], edits["del"], edits["ins"], len(reference)


def score(references: Sequence[str], hypotheses: Sequence[str]) -> Scores:
    scores: dict[str, object] = {}
    for name in UNITS:
        counts = _counts(references, hypotheses, name)
        errors, lengths = counts[:, :3].sum(axis=1), counts[:, 3]
        scores[name] = _percent(errors, lengths)
        totals = dict(zip(COUNTS, counts.sum(axis=0).tolist(), strict=True))
        scores[f"{name}_details"] = {"interval": _bootstrap_interval(errors, lengths), **totals}
    return cast(Scores, scores)


def error_rate(references: Sequence[str], hypotheses: Sequence[str], name: str) -> float:
    counts = _counts(references, hypotheses, name)
    return _percent(counts[:, :3], counts[:, 3])


def _counts(references: Sequence[str], hypotheses: Sequence[str], name: str) -> np.ndarray:
    return np.array([count_errors(*map(UNITS[name], pair)) for pair in zip(references, hypotheses, strict=True)])


def _percent(errors: np.ndarray, lengths: np.ndarray) -> float:
    return 100 * int(errors.sum()) / max(int(lengths.sum()), 1)


def _bootstrap_interval(errors: np.ndarray, lengths: np.ndarray) -> list[float]:
    """The middle 95% of the rate, over sets of utterances drawn with replacement."""
    generator, order = np.random.default_rng(0), np.lexsort((errors, lengths))
    draws = (order[generator.integers(len(order), size=len(order))] for _ in range(BOOTSTRAP_SAMPLES))
    return np.percentile([_percent(errors[drawn], lengths[drawn]) for drawn in draws], [2.5, 97.5]).tolist()


def align(reference: str, hypothesis: str) -> list[tuple[str, str]]:
    """Pairs of mixed units, with GAP opposite an insertion or a deletion."""
    return [tuple(pair) for pair in kaldialign.align(mixed_units(reference), mixed_units(hypothesis), GAP)]


def errors_by_confidence(
    alignments: Iterable[Sequence[tuple[str, str]]], confidences: Sequence[float]
) -> ErrorsByConfidence | None:
    """`confidences` has one for each unit that was heard. A deleted word has none, and is not counted."""
    is_wrong = np.array([said != heard for pairs in alignments for said, heard in pairs if heard != GAP])
    if len(confidences) != len(is_wrong) or not (fifth := len(is_wrong) // 5):
        return None
    ranked = 100.0 * is_wrong[np.argsort(confidences, kind="stable")]
    return {"least_confident_fifth": float(ranked[:fifth].mean()), "rest": float(ranked[fifth:].mean())}


def show_pair(said: str, heard: str) -> str:
    return said if said == heard else f"({said or '*'}->{heard or '*'})"
