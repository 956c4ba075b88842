"""The part of a run's state that is plain data: its schedule, clock, loss scale and guards."""

from dataclasses import dataclass, field
from typing import TypedDict

from zipssl.data.sampler import SamplerState
from zipssl.train.divergence import LossMonitor, LossScaler
from zipssl.train.schedule import Schedule


class Rollback(TypedDict):
    update: int
    symptom: str


@dataclass
class MemoryCaps:
    """The caps decide the micro-batches, so an exact resume needs them."""

    holds_for: dict[str, object] = field(default_factory=dict)  # the hardware and the flags
    found_s: float | None = None  # by --max-duration auto
    lowered_s: list[float | None] = field(default_factory=list)  # each rank's, after it ran out of memory


@dataclass
class Progress:
    schedule: Schedule
    position: SamplerState = field(default_factory=SamplerState)
    monitor: LossMonitor = field(default_factory=LossMonitor)
    scaler: LossScaler = field(default_factory=LossScaler)
    num_averaged: int = 0
    # The periodic checkpoints. They fall on fixed updates, so stops and slow hosts do not change a rollback.
    rollback_points: list[int] = field(default_factory=list)
    rollbacks: list[Rollback] = field(default_factory=list)
    unlogged_sums: dict[str, float] = field(default_factory=dict)
    metrics_bytes: int = 0  # the size of metrics.jsonl at this update
    best_valid: dict[str, float] | None = None
    training_s: float = 0.0  # wall clock
    caps: MemoryCaps = field(default_factory=MemoryCaps)
