"""Two checkpoints: the modules ranked by how much they changed."""

import math
import statistics
from dataclasses import asdict, dataclass

import torch

from zipssl.errors import UserError
from zipssl.tools.diagnose.diagnosis import ODD_FACTOR, Diagnosis
from zipssl.tools.diagnose.groups import marked_groups, members
from zipssl.tools.diagnose.loading import InspectedModel

_MIN_RMS = 1e-3  # without this floor, any change to a module that starts at 0 would be infinite


@dataclass(frozen=True)
class WeightChange:
    change: float  # the norm of the difference over the smaller of the two norms; infinite if only one holds NaN
    size_ratio: float  # OTHER's norm over CHECKPOINT's
    cosine: float


def shared_modules(first: InspectedModel, other: InspectedModel) -> list[str]:
    def shapes(inspected: InspectedModel, module: str) -> dict[str, torch.Size]:
        return {name: inspected.weights[name].shape for name in inspected.modules.get(module, [])}

    shared = [name for name in first.modules if shapes(first, name) == shapes(other, name)]
    if 2 * len(shared) < min(len(first.modules), len(other.modules)):
        raise UserError(
            f"{first.path} and {other.path} are models of different sizes, so they cannot be compared",
            "Give two checkpoints of one run, or a pretrained one and one fine-tuned from it; or diagnose each alone",
        )
    return shared


class Comparison:
    def __init__(self, first: Diagnosis, other: Diagnosis) -> None:
        self.first, self.other = first, other
        shared = shared_modules(first.inspected, other.inspected)
        self.unshared = [name for name in first.leaves | other.leaves if name not in shared]
        self.leaves = {name: self._change([name]) for name in shared}
        self.median = statistics.median(each.change for each in self.leaves.values())

        # A group whose modules have all changed far more than the median is ranked in front of them.
        non_zero = [name for name in shared if first.leaves[name].weights.rms > _MIN_RMS]
        marked = {name for name in non_zero if ODD_FACTOR * self.median < self.leaves[name].change < math.inf}
        self.changes = dict(self.leaves)
        rank = {name: (each.change, False) for name, each in self.leaves.items()}
        for group in marked_groups(marked, non_zero):
            inside = members(group, shared)
            self.changes[group] = self._change(inside)
            rank[group] = (max(rank[name][0] for name in inside), True)
        self.ranked = sorted(rank, key=rank.__getitem__, reverse=True)

    def to_json(self) -> dict[str, object]:
        names = [*self.ranked, *(name for name in self.unshared if name in self.first.leaves)]
        unknown = WeightChange(math.nan, math.nan, math.nan)
        modules = [
            self.first.module(name).to_json()
            | asdict(self.changes.get(name, unknown))
            | {"other": self.other.module(name).to_json() if name in self.changes else None}
            for name in names
        ]
        other = {name: value for name, value in self.other.to_json().items() if name != "modules"}
        return self.first.to_json() | {"modules": modules, "median_change": self.median, "other": other}

    def _change(self, modules: list[str]) -> WeightChange:
        pair = self.first.inspected, self.other.inspected
        names = [name for module in modules for name in pair[0].modules[module]]
        saved = [torch.cat([each.weights[name].flatten() for name in names]) for each in pair]
        before, after = (weights.nan_to_num(0, 0, 0).double() for weights in saved)
        norm, other_norm = before.norm(), after.norm()
        change = float((after - before).norm()) / max(float(min(norm, other_norm)), _MIN_RMS * math.sqrt(len(before)))
        change = change if torch.equal(saved[0].isfinite(), saved[1].isfinite()) else math.inf
        return WeightChange(change, float(other_norm / norm), float(before @ after / (norm * other_norm)))
