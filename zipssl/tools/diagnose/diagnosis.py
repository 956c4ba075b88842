"""One checkpoint: each module's statistics, and the modules ranked by how likely they are to be at fault."""

import math
import statistics
from dataclasses import asdict, dataclass
from typing import cast

from zipssl.tools.diagnose.data import ProbeData
from zipssl.tools.diagnose.groups import marked_groups, members, parts_of
from zipssl.tools.diagnose.loading import InspectedModel
from zipssl.tools.diagnose.sizes import expected_sizes
from zipssl.tools.diagnose.stats import ForwardBackward, TensorStats, loss_if_scaled

ODD_FACTOR = 10.0  # a module this far from its expected size is reported
_RESIZE_FROM_FACTOR, _MAX_RESIZED = 4.0, 5  # the top suspects that are this far off get a trial at the expected size
_CLEAR_FALL, _CLEAR_RISE = 0.05, 0.25  # of the loss in that trial: a fall shows a fault, and a rise rules it out
_MIN_RISE_NATS = 0.05  # and at least this, as oversized logits can bring the loss on easy audio to 0
_HAS_LEARNT = 0.9  # of the loss of guessing


@dataclass
class ModuleStats:
    name: str
    leaves: list[str]  # itself, unless it is a group
    weights: TensorStats
    gradients: TensorStats
    activations: TensorStats
    size_factor: float  # see `TensorSize`, for this and `oddness`
    oddness: float
    importance: float
    loss_if_resized: float | None = None

    def to_json(self) -> dict[str, object]:
        elements = self.weights.count + self.weights.non_finite
        return asdict(self) | {"is_group": self.leaves != [self.name], "elements": elements}


class Diagnosis:
    def __init__(self, inspected: InspectedModel, data: ProbeData) -> None:
        self.inspected, self.data = inspected, data
        self.measured, sizes = ForwardBackward(inspected.model, data), expected_sizes(inspected)
        sums = self.measured.sums
        self.loss_over_guessing = data.task.loss_over_guessing(sums) if data.task and sums["frames"] else math.nan
        self._sizes = {leaf: {name: sizes[name] for name in names} for leaf, names in inspected.modules.items()}
        self.leaves = {name: self._leaf(name, tensors) for name, tensors in inspected.modules.items()}
        total = sum(leaf.importance for leaf in self.leaves.values() if math.isfinite(leaf.importance))
        for leaf in self.leaves.values():
            leaf.importance = leaf.importance / total if total else math.nan

        groups = [self.module(name) for name in self._odd_groups()]
        grouped = {name for group in groups for name in group.leaves}
        # A module that is part of an odd group is judged with it.
        self.suspects = [*groups, *(leaf for leaf in self.leaves.values() if leaf.name not in grouped)]
        self.suspects.sort(key=self._suspicion, reverse=True)
        for module in self.suspects[:_MAX_RESIZED] if data.task else []:
            self._try_resizing(module)
        self.suspects.sort(key=self._suspicion, reverse=True)
        self.ranked: list[ModuleStats] = []  # the suspects, each group followed by its members
        for module in self.suspects:
            self.ranked += [module, *(self.leaves[name] for name in module.leaves if name != module.name)]

    def resizing_helps(self, module: ModuleStats) -> bool:
        after = module.loss_if_resized
        return after is not None and math.isfinite(after) and not after > (1 - _CLEAR_FALL) * self.measured.loss

    def size_is_needed(self, module: ModuleStats) -> bool:
        rise = (module.loss_if_resized or 0.0) - self.measured.loss
        # The loss is given per masked frame, and may also hold that of about as many unmasked ones.
        flags = self.inspected.header.settings if self.inspected.header else {}
        least_nats = _MIN_RISE_NATS * (1 + cast(float, flags.get("pred_nomask_weight") or 0))
        return self.loss_over_guessing < _HAS_LEARNT and rise > max(_CLEAR_RISE * self.measured.loss, least_nats)

    def module(self, name: str) -> ModuleStats:
        if name in self.leaves:
            return self.leaves[name]
        leaves = [self.leaves[each] for each in members(name, self.leaves)]
        return ModuleStats(
            name,
            [leaf.name for leaf in leaves],
            TensorStats.merged([leaf.weights for leaf in leaves]),
            TensorStats.merged([leaf.gradients for leaf in leaves]),
            self.measured.activations.get(name, TensorStats()),
            statistics.median(leaf.size_factor for leaf in leaves),
            max(leaf.oddness for leaf in leaves),
            sum(leaf.importance for leaf in leaves),
        )

    def to_json(self) -> dict[str, object]:
        return {
            "checkpoint": str(self.inspected.path),
            "stage": self.inspected.stage,
            "update": self.inspected.update,
            "parameters": self.inspected.num_parameters,
            "data": self.data.to_json(),
            "loss": self.measured.loss if self.data.task else None,
            "loss_over_guessing": self.loss_over_guessing,
            "modules": [module.to_json() for module in self.ranked],
            "parts": [self.module(name).to_json() for name in parts_of(self.leaves)],
        }

    def _leaf(self, name: str, tensors: list[str]) -> ModuleStats:
        weights = TensorStats.merged([TensorStats.of(self.inspected.weights[each]) for each in tensors])
        gradients = TensorStats.merged([self.measured.gradients.get(each, TensorStats()) for each in tensors])
        sizes, activations = self._sizes[name].values(), self.measured.activations.get(name, TensorStats())
        factor = max((size.factor for size in sizes), key=lambda each: max(each, 1 / each) if each else math.inf)
        # A buffer has no gradient, and so no importance. That of a user's head, which was not run, is unknown.
        is_buffer = tensors[0] in self.inspected.initial_weights and not (gradients.count or gradients.non_finite)
        importance = 0.0 if is_buffer else weights.abs_mean * gradients.abs_mean * weights.count
        oddness = max(size.oddness for size in sizes)
        return ModuleStats(name, [name], weights, gradients, activations, factor, oddness, importance)

    def _odd_groups(self) -> list[str]:
        # Offsets are left out: one near 0 stays small even when its whole group is scaled.
        scalable = [name for name in self.leaves if not all(size.is_offset for size in self._sizes[name].values())]
        finite = [name for name in scalable if not self.leaves[name].weights.non_finite]
        large = {name for name in finite if self.leaves[name].size_factor >= ODD_FACTOR}
        small = {name for name in finite if self.leaves[name].size_factor <= 1 / ODD_FACTOR}
        return marked_groups(large, scalable) + marked_groups(small, scalable)

    def _try_resizing(self, module: ModuleStats) -> None:
        factors = {
            name: size.expected_rms / size.rms
            for leaf in module.leaves
            for name, size in self._sizes[leaf].items()
            if size.rms and not 1 / _RESIZE_FROM_FACTOR < size.factor < _RESIZE_FROM_FACTOR
        }
        if factors:
            module.loss_if_resized = loss_if_scaled(self.inspected.model, self.data, factors)

    def _suspicion(self, module: ModuleStats) -> tuple[bool, float, float]:
        gain = -(module.loss_if_resized or 0.0) if self.resizing_helps(module) else -math.inf
        oddness = min(module.oddness, ODD_FACTOR) if self.size_is_needed(module) else module.oddness
        return module.weights.non_finite > 0, gain, oddness
