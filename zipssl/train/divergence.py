"""Telling a run that has diverged from one that had a bad update.

Every decision is a function of the all-reduced sums and of saved state, so all ranks reach it together, and a resumed
run reaches it at the same update.
"""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from zipssl.errors import UserError
from zipssl.limits import MAX_UNUSABLE_SHARE

NON_FINITE_STREAK = 5
MIN_LOSS_SCALE = 2.0**-10
HIGH_RATE_FACTOR = 3.0  # times the default learning rate
_GIVEN_BACK = 0.75  # a lasting rise is a divergence if it undoes this share of the gain over guessing
_MIN_RISE = 0.15  # in units of the loss of guessing
_UNTRAINED_DRIFT = 0.5  # a loss above guessing may rise by this share of its excess, as dropout schedules change
NOT_LEARNING = 0.95  # a loss above this share of that of guessing
_CLEAR_GAIN = 0.98  # a loss below this share of the lowest so far is still falling
_MIN_SKIPPED_CUTS, _SKIP_MEMORY = 8, 0.99


class DivergenceError(Exception):
    def __init__(self, symptom: str, last_good_update: int) -> None:
        super().__init__(symptom)
        self.symptom = symptom
        self.last_good_update = last_good_update


@dataclass
class LossScaler:
    """fp16's dynamic loss scale. It starts as low as 1 because a summed loss already has large gradients."""

    value: float = 1.0
    clean_updates: int = 0

    def grow(self) -> None:
        self.clean_updates += 1
        if self.clean_updates >= (100 if self.value < 32 else 2000):
            self.value, self.clean_updates = self.value * 2, 0

    def shrink(self) -> None:
        self.value, self.clean_updates = self.value / 2, 0


@dataclass
class LossMonitor:
    recent: list[float] = field(default_factory=list)  # each update's loss over that of guessing
    best: float | None = None  # the lowest median of `recent`
    lowest: float | None = None  # the same, counting medians of fewer updates, and only clear gains
    last_good_update: int = 0
    non_finite_streak: int = 0
    risen_updates: int = 0
    stalled_updates: int = 0
    recent_cuts: float = 0.0
    recent_skipped_cuts: float = 0.0

    @property
    def has_learnt(self) -> bool:
        return self.best is not None and self.best <= NOT_LEARNING

    def after_non_finite(self) -> None:
        self.non_finite_streak += 1
        if self.non_finite_streak >= NON_FINITE_STREAK:
            raise DivergenceError(f"{self.non_finite_streak} updates in a row were not finite", self.last_good_update)

    def after_overflow(self, scale: float) -> None:
        if scale < MIN_LOSS_SCALE:
            raise DivergenceError(f"the fp16 loss scale collapsed to {scale:.2g}", self.last_good_update)

    def after_update(self, update: int, loss_over_guessing: float, window: int, rate_is_high: bool) -> None:
        self.non_finite_streak = 0
        self.recent = [*self.recent[1 - window :], loss_over_guessing]
        level = statistics.median(self.recent)

        # A stall counts only at a high rate: CTC from scratch sits at guessing for a while in a healthy run.
        is_falling = self.lowest is None or level < _CLEAR_GAIN * self.lowest
        self.lowest = level if is_falling else self.lowest
        is_stalled = rate_is_high and level > NOT_LEARNING and not is_falling
        self.stalled_updates = self.stalled_updates + 1 if is_stalled else 0
        if self.stalled_updates >= 2 * window:
            symptom = f"for {2 * window} updates at a high learning rate, the model did no better than guessing"
            raise DivergenceError(symptom, self.last_good_update if self.has_learnt else 0)
        if len(self.recent) < window:
            return

        self.best = level if self.best is None else min(self.best, level)
        margin = max(_GIVEN_BACK * (1 - self.best), _MIN_RISE + _UNTRAINED_DRIFT * max(0.0, self.best - 1))
        if level <= self.best + margin / 2 and not self.stalled_updates:
            self.last_good_update = update - window  # the median lags the loss by up to a window
        self.risen_updates = self.risen_updates + 1 if level > self.best + margin else 0
        if self.risen_updates >= window:
            symptom = f"the loss rose from {self.best:.2f} to {level:.2f} times that of guessing, and stayed there"
            raise DivergenceError(symptom, self.last_good_update if self.has_learnt else 0)

    def after_loading(self, cuts: float, skipped_cuts: float, skipped_path: Path) -> None:
        self.recent_cuts = self.recent_cuts * _SKIP_MEMORY + cuts
        self.recent_skipped_cuts = self.recent_skipped_cuts * _SKIP_MEMORY + skipped_cuts
        share = self.recent_skipped_cuts / max(self.recent_cuts, 1.0)
        if self.recent_skipped_cuts >= _MIN_SKIPPED_CUTS and share > MAX_UNUSABLE_SHARE:
            raise UserError(
                f"{share:.0%} of the latest cuts could not be used; {skipped_path} has the reasons",
                "Restore the audio (`zipssl check` lists every fault) or free some memory, and repeat the command",
            )


def median_window(planned_updates: int) -> int:
    return min(max(planned_updates // 10, 10), 50)
