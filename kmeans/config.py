"""The settings that a sample and a codebook were made with. The field names are part of both files' formats."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Literal

from zipssl.config import flag

Backend = Literal["faiss", "sklearn"]


@dataclass(frozen=True)
class FeatureConfig:
    """A teacher is identified by the hash of its weights, so its file may move."""

    features: str  # "cepstra", "mfcc", "huggingface", or the family of a checkpoint's encoder
    weights_hash: str | None = None
    layer: int | None = None
    teacher: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"layer {self.layer} of {self.teacher}" if self.teacher else self.features


@dataclass(frozen=True)
class DumpConfig:
    source: FeatureConfig
    fingerprint: str  # of the train cuts
    max_frames: int = 200_000
    seed: int = 0


@dataclass(frozen=True)
class FitConfig:
    sampling: DumpConfig
    num_clusters: int = 500
    backend: Backend = "faiss"
    seed: int = 0


def difference(stored: object, wanted: object) -> str | None:
    """The first difference between two configs of one class, worded to follow "was made"."""
    assert is_dataclass(stored)
    for item in fields(stored):
        old, new = getattr(stored, item.name), getattr(wanted, item.name)
        if old == new:
            continue
        if isinstance(old, FeatureConfig):
            return f"from other weights of {old}" if str(old) == str(new) else f"from {old}, not from {new}"
        if is_dataclass(old):
            return difference(old, new)
        if item.name == "fingerprint":
            return "from other train cuts"
        name = "--max-frames (as capped by --memory-budget-mb)" if item.name == "max_frames" else flag(item.name)
        return f"with {name} {old}, not {new}"
    return None
