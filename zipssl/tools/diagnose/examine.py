"""One checkpoint: each module's statistics, and the modules ranked by how likely they are to be at fault."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from zipssl.tools.diagnose.groups import members, parts_of, wholly_marked
from zipssl.tools.diagnose.measure import Measurements, Moments, loss_with, measure
from zipssl.tools.diagnose.sample import Sample
from zipssl.tools.diagnose.sizes import Size, judge_sizes
from zipssl.tools.diagnose.subject import Subject

ODD_FACTOR = 10.0  # a module this far from its expected size is worth a word
_TRIED_FROM_FACTOR, _MAX_TRIALS = 4.0, 5
_CLEAR_FALL, _CLEAR_RISE = 0.05, 0.25  # of the loss; a rise clears a module of blame, so it must be beyond doubt
_HAS_LEARNT = 0.9  # of the loss of guessing


@dataclass
class Module:
    name: str
    leaves: list[str]  # itself, unless it is a group
    weights: Moments
    gradients: Moments
    activations: Moments
    size_factor: float
    oddness: float
    importance: float = math.nan
    loss_if_resized: float | None = None

    def figures(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "is_group": self.leaves != [self.name],
            "elements": self.weights.count + self.weights.non_finite,
            "size_factor": self.size_factor,
            "loss_if_resized": self.loss_if_resized,
            "importance": self.importance,
            **{kind: getattr(self, kind).figures() for kind in ("weights", "activations", "gradients")},
        }


class Examination:
    def __init__(self, subject: Subject, sample: Sample) -> None:
        self.subject, self.sample = subject, sample
        self.measured: Measurements = measure(subject.model, sample)
        self._sizes = judge_sizes(subject)
        self.leaves = {name: self._leaf(name, tensors) for name, tensors in subject.modules.items()}
        total = sum(leaf.importance for leaf in self.leaves.values() if math.isfinite(leaf.importance))
        for leaf in self.leaves.values():
            leaf.importance = leaf.importance / total if total else math.nan

        groups = [self.group(name) for name in self._odd_groups()]
        grouped = {name for group in groups for name in group.leaves}
        # A module that is part of an odd group is judged with it.
        self.suspects = [*groups, *(leaf for leaf in self.leaves.values() if leaf.name not in grouped)]
        self.suspects.sort(key=self._suspicion, reverse=True)
        for module in self.suspects[: _MAX_TRIALS * bool(sample.task)]:
            self._try_resizing(module)
        self.suspects.sort(key=self._suspicion, reverse=True)
        self.ranked = [
            each
            for module in self.suspects
            for each in (module, *(self.leaves[name] for name in module.leaves if name != module.name))
        ]

    @property
    def loss_over_guessing(self) -> float:
        task, sums = self.sample.task, self.measured.sums
        return task.loss_over_guessing(sums) if task and sums["frames"] else math.nan

    def resizing_helps(self, module: Module) -> bool:
        after = module.loss_if_resized
        return after is not None and math.isfinite(after) and not after > (1 - _CLEAR_FALL) * self.measured.loss

    def size_is_needed(self, module: Module) -> bool:
        after = module.loss_if_resized or 0.0
        return self.loss_over_guessing < _HAS_LEARNT and after > (1 + _CLEAR_RISE) * self.measured.loss

    def group(self, name: str) -> Module:
        if name in self.leaves:
            return self.leaves[name]
        leaves = [self.leaves[each] for each in members(name, self.leaves)]
        return Module(
            name,
            [leaf.name for leaf in leaves],
            Moments.merged([leaf.weights for leaf in leaves]),
            Moments.merged([leaf.gradients for leaf in leaves]),
            self.measured.activations[name],
            statistics.median(leaf.size_factor for leaf in leaves),
            max(leaf.oddness for leaf in leaves),
            sum(leaf.importance for leaf in leaves),
        )

    def figures(self) -> dict[str, Any]:
        subject, sample = self.subject, self.sample
        return {
            "checkpoint": str(subject.path),
            "stage": subject.stage,
            "update": subject.update,
            "parameters": sum(weight.numel() for weight in subject.model.parameters()),
            "data": {
                "source": sample.source,
                "why_stand_in": sample.why_stand_in,
                "utterances": len(sample.utterances),
                "seconds": sample.seconds,
            },
            "loss": self.measured.loss if sample.task else None,
            "loss_over_guessing": self.loss_over_guessing,
            "modules": [module.figures() for module in self.ranked],
            "parts": [self.group(name).figures() for name in parts_of(self.leaves)],
        }

    def _leaf(self, name: str, tensors: list[str]) -> Module:
        weights = Moments.of(self.subject.weights[each] for each in tensors)
        gradients = Moments.of(self.measured.gradients[each] for each in tensors if each in self.measured.gradients)
        sizes = [self._sizes[each] for each in tensors]
        factor = max((size.factor for size in sizes), key=lambda each: max(each, 1 / each) if each else math.inf)
        has_gradient = gradients.count or gradients.non_finite
        importance = weights.abs_mean * gradients.abs_mean * weights.count if has_gradient else 0.0
        oddness = max(size.oddness for size in sizes)
        return Module(name, [name], weights, gradients, self.measured.activations[name], factor, oddness, importance)

    def _odd_groups(self) -> list[str]:
        # Offsets may be near 0, and then stay small however their group is scaled.
        telling = [name for name in self.leaves if not all(size.is_offset for size in self._sizes_of(name).values())]
        finite = [name for name in telling if not self.leaves[name].weights.non_finite]
        large = {name for name in finite if self.leaves[name].size_factor >= ODD_FACTOR}
        small = {name for name in finite if self.leaves[name].size_factor <= 1 / ODD_FACTOR}
        return wholly_marked(large, telling) + wholly_marked(small, telling)

    def _sizes_of(self, leaf: str) -> dict[str, Size]:
        return {name: self._sizes[name] for name in self.subject.modules[leaf]}

    def _try_resizing(self, module: Module) -> None:
        """The test of an odd size: is the model better without it?"""
        factors = {
            name: size.peers_rms / size.rms
            for leaf in module.leaves
            for name, size in self._sizes_of(leaf).items()
            if size.rms and not 1 / _TRIED_FROM_FACTOR < size.factor < _TRIED_FROM_FACTOR
        }
        if factors:
            module.loss_if_resized = loss_with(self.subject.model, self.sample, factors)

    def _suspicion(self, module: Module) -> tuple[bool, float, float]:
        rescue = -(module.loss_if_resized or 0.0) if self.resizing_helps(module) else -math.inf
        oddness = min(module.oddness, ODD_FACTOR) if self.size_is_needed(module) else module.oddness
        return module.weights.non_finite > 0, rescue, oddness
