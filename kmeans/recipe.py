"""The settings that decide a sample and a codebook. Both files record them, so a repeated command can compare."""

from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal

from zipssl.config import flag


@dataclass(frozen=True)
class Source:
    """What is clustered. A teacher is known by its weights, so it may move but not change."""

    features: Literal["cepstra", "mfcc", "zipformer", "huggingface"]
    weights_hash: str | None = None
    layer: int | None = None
    teacher: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"layer {self.layer} of {self.teacher}" if self.teacher else self.features


@dataclass(frozen=True)
class Sampling:
    source: Source
    fingerprint: str  # of the train cuts
    max_frames: int = 200_000
    seed: int = 0

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Sampling":
        return replace(cls(**values), source=Source(**values["source"]))


@dataclass(frozen=True)
class Fitting:
    sampling: Sampling
    num_clusters: int = 500
    backend: Literal["faiss", "sklearn"] = "faiss"
    seed: int = 0

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Fitting":
        return replace(cls(**values), sampling=Sampling.from_dict(values["sampling"]))


def difference(stored: Any, wanted: Any) -> str | None:
    """The first way in which two recipes differ, in words that follow "was made"."""
    for item in fields(stored):
        old, new = getattr(stored, item.name), getattr(wanted, item.name)
        if old == new:
            continue
        if isinstance(old, Source):
            return f"from other weights of {old}" if str(old) == str(new) else f"from {old}, not from {new}"
        if is_dataclass(old):
            return difference(old, new)
        if item.name == "fingerprint":
            return "from other train cuts"
        name = "--max-frames (as capped by --memory-budget-mb)" if item.name == "max_frames" else flag(item.name)
        return f"with {name} {old}, not {new}"
    return None
