"""How a check ends."""

from dataclasses import dataclass, field
from typing import Any, Literal

Figures = dict[str, Any]


class Failed(Exception):
    """A check found something wrong. Its text is the cause."""


class Skipped(Exception):
    """A check cannot run here. Its text is the reason."""


@dataclass(frozen=True)
class Outcome:
    # One rank's check is `abandoned` when it has failed on another rank, for which this one may be waiting.
    status: Literal["passed", "failed", "skipped", "abandoned"]
    cause: str = ""
    figures: Figures = field(default_factory=dict)
