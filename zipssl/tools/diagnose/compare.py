"""Two checkpoints: the modules ranked by how much they changed."""

import math
import statistics
from dataclasses import asdict, dataclass
from typing import Any

import torch

from zipssl.errors import UserError
from zipssl.tools.diagnose.examine import ODD_FACTOR, Examination
from zipssl.tools.diagnose.groups import members, wholly_marked
from zipssl.tools.diagnose.subject import Subject

_LEAST_RMS = 1e-3  # a module that starts at 0 has not changed without bound as soon as it moves


@dataclass(frozen=True)
class Change:
    change: float  # the norm of the difference over the smaller of the two norms; infinite if NaN came or went
    size_ratio: float  # OTHER's norm over CHECKPOINT's
    cosine: float


def shared_modules(first: Subject, other: Subject) -> list[str]:
    def shapes(subject: Subject, module: str) -> dict[str, torch.Size]:
        return {name: subject.weights[name].shape for name in subject.modules.get(module, [])}

    shared = [name for name in first.modules if shapes(first, name) == shapes(other, name)]
    if 2 * len(shared) < min(len(first.modules), len(other.modules)):
        raise UserError(
            f"{first.path} and {other.path} are models of different sizes, so they cannot be compared",
            "Give two checkpoints of one run, or a pretrained one and one fine-tuned from it; or diagnose each alone",
        )
    return shared


class Comparison:
    def __init__(self, first: Examination, other: Examination) -> None:
        self.first, self.other = first, other
        shared = shared_modules(first.subject, other.subject)
        self.unshared = [name for name in first.leaves | other.leaves if name not in shared]
        self.leaves = {name: self._change([name]) for name in shared}
        self.median = statistics.median(each.change for each in self.leaves.values())

        bar = ODD_FACTOR * self.median
        telling = [name for name in shared if first.leaves[name].weights.rms > _LEAST_RMS]
        marked = {name for name in telling if bar < self.leaves[name].change < math.inf}
        self.changes = dict(self.leaves)
        rank = {name: (each.change, False) for name, each in self.leaves.items()}
        for group in wholly_marked(marked, telling):
            inside = members(group, shared)
            self.changes[group] = self._change(inside)
            rank[group] = (max(rank[name][0] for name in inside), True)
        self.ranked = sorted(rank, key=rank.__getitem__, reverse=True)

    def figures(self) -> dict[str, Any]:
        names = [*self.ranked, *(name for name in self.unshared if name in self.first.leaves)]
        unknown = Change(math.nan, math.nan, math.nan)
        modules = [self.first.group(name).figures() | asdict(self.changes.get(name, unknown)) for name in names]
        for module in modules:
            is_shared = module["name"] in self.changes
            module["other"] = self.other.group(module["name"]).figures() if is_shared else None
        other = {name: value for name, value in self.other.figures().items() if name != "modules"}
        return self.first.figures() | {"modules": modules, "median_change": self.median, "other": other}

    def _change(self, modules: list[str]) -> Change:
        sums, count, finite_alike = torch.zeros(4, dtype=torch.float64), 0, True
        for name in (name for module in modules for name in self.first.subject.modules[module]):
            pair = [each.subject.weights[name].flatten() for each in (self.first, self.other)]
            finite_alike &= torch.equal(pair[0].isfinite(), pair[1].isfinite())
            before, after = (tensor.nan_to_num(0, 0, 0).double() for tensor in pair)
            sums += torch.stack([before @ before, after @ after, (after - before).square().sum(), before @ after])
            count += len(before)
        norm, other_norm, distance = sums[:3].sqrt()
        change = float(distance) / max(float(min(norm, other_norm)), _LEAST_RMS * math.sqrt(count))
        return Change(
            change if finite_alike else math.inf, float(other_norm / norm), float(sums[3] / (norm * other_norm))
        )
