"""Rubik: Muon's step for matrices and Adam's for the rest, with a learnt and bounded size for each tensor.

A step moves a tensor by a share of that size, and shrinks it by just what such steps would add, so no tensor can grow
without bound. It is icefall's `BatchedRubik`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from zipssl.optim.flat import ROW_SIZE, FlatGroup, OptimizerState, RowOwners, rows_needed
from zipssl.optim.newton_schulz import orthogonalise, shares_pay

MIN_SIZE, MAX_SIZE = 0.03, 0.15
_SIZE_RATE, _SIZE_BETA, _SCALAR_SIZE = 0.05, 0.95, 0.05
_MATRIX_BETA, _ADAM_BETA, _POWER_BETA, _EPSILON = 0.99, 0.98, 0.98, 1e-8
_POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
_TENSOR_STATE = ("momentum", "grad_power", "line_power", "sizes", "max_sizes", "size_momentum")


def matrix_shape(shape: Sequence[int]) -> tuple[int, int] | None:
    """The axes are split where rows and columns come closest. None for a vector or a scalar."""
    if sum(size > 1 for size in shape) < 2:
        return None
    splits = [(math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in range(1, len(shape))]
    return min(splits, key=lambda split: abs(split[0] - split[1]))


class Rubik:
    """Works on a copy of the gradients in which tensors of one shape lie together, and the matrices come first.

    The matrix step runs in `dtype`. With `keeps_sizes`, a tensor that starts above `MAX_SIZE` is bounded by its own
    size instead: weights that another optimiser has trained would otherwise be shrunk until they lose what they learnt.
    """

    def __init__(self, group: FlatGroup, dtype: torch.dtype = torch.float32, keeps_sizes: bool = False) -> None:
        self.values, self.grads = group.values.view(-1, ROW_SIZE), group.grads.view(-1, ROW_SIZE)
        self._owners, self._dtype, self._keeps_sizes = RowOwners(group), dtype, keeps_sizes
        self._work = torch.zeros_like(self.values)

        by_shape: dict[tuple[int, int] | None, list[Tensor]] = defaultdict(list)
        own_rows = torch.arange(len(self.values)).split([rows_needed(each) for each in group.parameters])
        for parameter, rows in zip(group.parameters, own_rows, strict=True):
            by_shape[matrix_shape(parameter.shape)].append(rows)
        order: list[Tensor] = []
        # Views of the work buffer as (count, short side, long side). A shape and its transpose make one batch.
        batches: dict[torch.Size, list[Tensor]] = defaultdict(list)
        self._matrix_rows = 0
        for shape, members in by_shape.items():
            if shape:
                strides = ROW_SIZE * len(members[0]), shape[1], 1
                view = self._work.as_strided((len(members), *shape), strides, ROW_SIZE * self._matrix_rows)
                view = view.mT if shape[0] > shape[1] else view
                batches[view.shape[1:]].append(view)
                order += members
                self._matrix_rows += len(members) * len(members[0])
        self._batches = list(batches.values())
        rows = torch.cat(order + by_shape[None])
        self._order, self._places = rows.to(self.values.device), rows.argsort().to(self.values.device)
        self._line_shapes = [(sum(map(len, views)), 1, views[0].shape[2]) for views in self._batches]
        self._line_lengths = self.values.new_empty(sum(map(math.prod, self._line_shapes)))
        for lengths, (short_side, _) in zip(self._lines(self._line_lengths), batches, strict=True):
            lengths.fill_(short_side)

        self.steps = 0
        self.momentum = torch.zeros_like(self.values)
        self.grad_power = torch.zeros_like(self.values[self._matrix_rows :])
        self.line_power = torch.ones_like(self._line_lengths)  # a "line" is a row of a tall matrix, or else a column
        self.sizes, self.max_sizes, self.size_momentum = (self.values.new_zeros(len(own_rows)) for _ in range(3))

    def grad_norm(self) -> Tensor:
        return torch.dot(self.grads.flatten(), self.grads.flatten()).sqrt()

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float | None = None) -> None:
        if self.steps == 0:  # Weights may have been loaded since this was made.
            rms = self._owners.rms(self.values)
            self.max_sizes = rms.clamp(min=MAX_SIZE) if self._keeps_sizes else torch.full_like(rms, MAX_SIZE)
            self.sizes = rms.clamp(min=MIN_SIZE).minimum(self.max_sizes)
        kept, step_sizes = self._update_sizes(lr)
        torch.index_select(self.grads, 0, self._order, out=self._work)
        power_beta = min(_POWER_BETA, self.steps / (self.steps + 1))
        self._matrix_directions(power_beta)
        self._adam_directions(power_beta)
        owners = self._owners.of_rows
        self.values.mul_(kept[owners]).addcmul_(self._work.index_select(0, self._places), step_sizes[owners], value=-lr)
        self.steps += 1

    def state_dict(self) -> OptimizerState:
        state = {name: getattr(self, name) for name in _TENSOR_STATE}
        return state | {"steps": self.steps, "keeps_sizes": self._keeps_sizes}

    def load_state_dict(self, state: OptimizerState) -> None:
        for name in _TENSOR_STATE:
            getattr(self, name).copy_(state[name])
        self.steps, self._keeps_sizes = state["steps"], state["keeps_sizes"]

    def _update_sizes(self, lr: float) -> tuple[Tensor, Tensor]:
        """The share of each tensor that this step keeps, and the size that its direction is scaled to."""
        size_grads = self._owners.sum(torch.mul(self.values, self.grads, out=self._work).sum(dim=1))
        self.size_momentum.mul_(_SIZE_BETA).add_(size_grads)
        growth = 1 - _SIZE_RATE * lr * size_grads.add_(self.size_momentum, alpha=_SIZE_BETA).sign_()
        old, self.sizes = self.sizes, (self.sizes * growth).clamp_(min=MIN_SIZE).minimum(self.max_sizes)
        # A frozen tensor never has a gradient, and takes no steps for the decay to balance.
        is_fixed = self._owners.is_scalar | (self.size_momentum == 0)
        kept = (self.sizes / old * (1 - lr**2 / 2)).masked_fill_(is_fixed, 1.0)
        return kept, self.sizes.masked_fill(self._owners.is_scalar, _SCALAR_SIZE)

    def _adam_directions(self, power_beta: float) -> None:
        grads, momentum = self._work[self._matrix_rows :], self.momentum[self._matrix_rows :]
        self.grad_power.mul_(power_beta).addcmul_(grads, grads, value=1 - power_beta)
        grads.lerp_(momentum.lerp_(grads, 1 - _ADAM_BETA), _ADAM_BETA).div_(self.grad_power.sqrt().add_(_EPSILON))

    def _matrix_directions(self, power_beta: float) -> None:
        beta = min(_MATRIX_BETA, 1 - 1 / (10 + 0.2 * self.steps))
        grads, momentum = self._work[: self._matrix_rows], self.momentum[: self._matrix_rows]
        grads.lerp_(momentum.lerp_(grads, 1 - beta), beta)

        # Each line's numbers are in one vector for all shapes, since a GPU's cost here is the count of kernels.
        line_norms, results = torch.empty_like(self.line_power), []
        all_scales = self._lines(self._line_scales())
        for views, scales, norms in zip(self._batches, all_scales, self._lines(line_norms), strict=True):
            x = views[0].new_empty((len(scales), *views[0].shape[1:]), dtype=self._dtype)
            for view, part, part_scales in _parts(views, x, scales):
                torch.mul(view, part_scales, out=part)
            x /= torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).mul_(1.01).add_(1e-6)
            is_cheaper = x.dtype == torch.float32 and shares_pay(x)
            results.append(orthogonalise(x, _POLAR_EXPRESS, share_grams=is_cheaper))
            _column_norms(results[-1], out=norms)
        self.line_power.lerp_(line_norms.square_().div_(self._line_lengths), 1 - power_beta)

        all_scales = self._lines(self._line_scales().mul_(math.sqrt((1 - beta) / (1 + beta))))
        for views, x, scales in zip(self._batches, results, all_scales, strict=True):
            for view, part, part_scales in _parts(views, x, scales):
                torch.mul(part, part_scales, out=view)

    def _line_scales(self) -> Tensor:
        return self.line_power.sqrt().add_(_EPSILON).reciprocal_()

    def _lines(self, numbers: Tensor) -> list[Tensor]:
        """Each batch's part of a vector that has a number for every line."""
        parts = numbers.split([math.prod(shape) for shape in self._line_shapes]) if self._line_shapes else ()
        return [part.view(shape) for part, shape in zip(parts, self._line_shapes, strict=True)]


def _parts(views: Sequence[Tensor], *batched: Tensor) -> "zip[tuple[Tensor, ...]]":
    """Each view of a batch, with its part of each tensor."""
    counts = [len(view) for view in views]
    return zip(views, *(tensor.split(counts) for tensor in batched), strict=True)


def _column_norms(x: Tensor, out: Tensor) -> None:
    if x.is_cpu:  # There, a norm along any axis but the last is ten times slower than this.
        torch.sum(x.float().square(), dim=1, keepdim=True, out=out).sqrt_()
    else:
        torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=out.dtype, out=out)
