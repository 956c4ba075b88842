"""Everything but the tensors that a run needs to go on exactly."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from zipcore.training.guards import Health, LossScale
from zipcore.training.planner import Position
from zipcore.training.schedule import Schedule


@dataclass
class MemoryCaps:
    """What the run has learnt of its memory. The caps decide the micro-batches, so an exact resume needs them."""

    holds_for: dict[str, Any] = field(default_factory=dict)  # the hardware and the flags
    found_s: float | None = None  # by --max-duration auto
    lowered_s: list[float | None] = field(default_factory=list)  # each rank's, after it ran out of memory


@dataclass
class RunState:
    schedule: Schedule
    position: Position = field(default_factory=Position)
    health: Health = field(default_factory=Health)
    loss_scale: LossScale = field(default_factory=LossScale)
    num_averaged: int = 0
    landmarks: list[int] = field(default_factory=list)  # the updates of the periodic checkpoints
    unlogged_sums: dict[str, float] = field(default_factory=dict)
    metrics_bytes: int = 0  # how much of metrics.jsonl belongs to this state
    best_valid: dict[str, float] | None = None
    recoveries: list[dict[str, Any]] = field(default_factory=list)
    training_s: float = 0.0  # wall clock
    caps: MemoryCaps = field(default_factory=MemoryCaps)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> "RunState":
        parts = {"schedule": Schedule, "position": Position, "health": Health, "loss_scale": LossScale}
        parts["caps"] = MemoryCaps  # which a run may have been saved without
        return RunState(**saved | {name: cls(**saved[name]) for name, cls in parts.items() if name in saved})
