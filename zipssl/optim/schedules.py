"""The optimisers' names and learning-rate schedules. This imports no torch, so `--help` is quick."""

import math
from typing import Literal

OptimizerName = Literal["scaled-adam", "rubik", "adamw", "muon"]
_FINAL_SHARE = 0.025


def rubik_factor(progress: float) -> float:
    """The share of the base rate as a run goes from 0 to 1: halfway between a straight line and a cosine."""
    progress = min(progress, 1.0)
    return _FINAL_SHARE + (1 - _FINAL_SHARE) * (1 - progress + math.cos(math.pi / 2 * progress) ** 2) / 2


def eden_factor(batch_ratio: float, epoch_ratio: float, warmup_ratio: float, warmup_start: float) -> float:
    """The share of the base rate. Each ratio is the progress so far over that term's length, in any one unit."""
    decay = ((1 + batch_ratio**2) * (1 + epoch_ratio**2)) ** -0.25
    return decay * min(1.0, warmup_start + (1 - warmup_start) * warmup_ratio)
