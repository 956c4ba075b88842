"""What every search returns."""

import math
from typing import NamedTuple


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...] = ()
    frames: tuple[int, ...] = ()  # The encoder frame of each token; empty from the attention head, which has no times.
    score: float = 0.0  # A log-probability. Greedy searches leave it at 0.
    log_probs: tuple[float, ...] = ()  # The head's, for each token at its likeliest frame. Empty where `frames` is.


def log_add(first: float, second: float) -> float:
    if first < second:
        first, second = second, first
    return first if second == -math.inf else first + math.log1p(math.exp(second - first))
