"""ScaledAdam: Adam whose steps are proportional to each tensor's size, and which learns that size as well."""

import math

import torch
from torch import Tensor

from zipssl.compiling import compiled, varying
from zipssl.devices import upload
from zipssl.optim.flat import ROW_SIZE, FlatGroup, OptimizerState, RowOwners

BETA1, BETA2, EPSILON = 0.9, 0.98, 1e-8
SCALAR_RATE, SCALAR_BOUND = 0.1, 10.0
MIN_RMS, MAX_RMS, MAX_SIZE_STEP = 1e-5, 3.0, 0.1
SIZE_PERIOD = 4  # updates between changes to each tensor's size
CLIP_FACTOR, CLIP_PERIOD, EARLY_CLIP_STEPS = 2.0, 100, (10, 20, 40)

# On a CPU the update goes through the buffers in blocks that stay in the cache. A GPU takes them whole.
_CPU_BLOCK_ROWS = 1024
_TENSOR_STATE = ("momentum", "grad_power", "rms", "size_grads", "size_grad_power")


class GradClipper:
    """Limits the gradient norm to a multiple of its recent median."""

    def __init__(self) -> None:
        self.norms: list[float] = []
        self.threshold = math.inf

    def factor(self, norm: float, step: int) -> float:
        finite = math.isfinite(norm)
        if step > 0:
            self.norms = [*self.norms, norm if finite else math.inf][-CLIP_PERIOD:]
            if step in EARLY_CLIP_STEPS or step % CLIP_PERIOD == 0:
                median = sorted(self.norms)[2 * (len(self.norms) // 4)]
                # A median of zero, from updates with no gradient, would stop training until the next period.
                if 0 < median < math.inf:
                    self.threshold = median * CLIP_FACTOR * (2 if step < CLIP_PERIOD else 1)
        return min(1.0, self.threshold / (norm + 1e-20)) if finite else 0.0


class ScaledAdam:
    """Views a group's flat buffers as matrices."""

    def __init__(self, group: FlatGroup, is_compiled: bool = False) -> None:
        self.is_compiled = is_compiled
        device = group.values.device
        self.values, self.grads = group.values.view(-1, ROW_SIZE), group.grads.view(-1, ROW_SIZE)
        self.owners = RowOwners(group)
        self.block_rows = _CPU_BLOCK_ROWS if device.type == "cpu" else len(self.values)

        self.steps = 0
        self.clipper = GradClipper()
        self.clip_factor = 1.0  # What the last step multiplied the gradients by.
        self.momentum, self.grad_power = torch.zeros_like(self.values), torch.zeros_like(self.values)
        self.rms = self._measure_rms()
        self.size_grads = self.rms.new_zeros(SIZE_PERIOD, len(self.rms))
        self.size_grad_power = torch.zeros_like(self.rms)

    @torch.no_grad()
    def grad_norm(self) -> Tensor:
        """The gradients' norm, in units of each tensor's size, by which they are clipped."""
        if self.steps == 0:  # Weights may have been loaded since this was made.
            self.rms = self._measure_rms()
        grad_squares, self._latest_size_grads = self._measure_grads()
        return (grad_squares * self.rms.square()).sum().sqrt()

    @torch.no_grad()
    def step(self, lr: float, grad_norm: float | None = None) -> None:
        norm = float(self.grad_norm()) if grad_norm is None else grad_norm
        size_grads = self._latest_size_grads
        self.clip_factor = self.clipper.factor(norm, self.steps)
        if self.clip_factor == 0:
            self.grads.zero_()
            size_grads.zero_()
        self.size_grads[self.steps % SIZE_PERIOD] = size_grads * self.clip_factor
        if (self.steps + 1) % SIZE_PERIOD == 0:
            self.rms = self._measure_rms()
            self._update(lr, self._size_steps(lr))
        else:
            self._update(lr, None)
        scalar_rows = self.owners.scalar_rows
        self.values[scalar_rows] = self.values[scalar_rows].clamp(-SCALAR_BOUND, SCALAR_BOUND)
        self.steps += 1

    def state_dict(self) -> OptimizerState:
        state = {name: getattr(self, name) for name in _TENSOR_STATE}
        return state | {"steps": self.steps, "norms": list(self.clipper.norms), "threshold": self.clipper.threshold}

    def load_state_dict(self, state: OptimizerState) -> None:
        for name in _TENSOR_STATE:
            getattr(self, name).copy_(state[name])
        self.steps = state["steps"]
        self.clipper.norms, self.clipper.threshold = list(state["norms"]), state["threshold"]

    def _blocks(self, *matrices: Tensor) -> "zip[tuple[Tensor, ...]]":
        return zip(*(matrix.split(self.block_rows) for matrix in matrices), strict=True)

    def _measure_rms(self) -> Tensor:
        """Each tensor's root mean square. A scalar has a fixed rate in its place."""
        return self.owners.rms(self.values).masked_fill(self.owners.is_scalar, SCALAR_RATE)

    def _measure_grads(self) -> tuple[Tensor, Tensor]:
        """Each tensor's sum of grad^2, and of grad * value, which is the gradient of its log size."""
        if self.is_compiled:
            squares, products = compiled(_row_sums)(*_rows_varying(self.values, self.grads))
            return self.owners.sum(squares), self.owners.sum(products)
        norms, products = self.values.new_empty(2, len(self.values))
        for values, grads, block_norms, block_products in self._blocks(self.values, self.grads, norms, products):
            torch.sum(values * grads, dim=1, out=block_products)
            torch.linalg.vector_norm(grads, dim=1, out=block_norms)
        return self.owners.sum(norms.square()), self.owners.sum(products)

    def _size_steps(self, lr: float) -> Tensor:
        """The share by which each tensor should grow."""
        beta = BETA2**SIZE_PERIOD
        self.size_grad_power.lerp_(self.size_grads.square().mean(dim=0), 1 - beta)
        rate = SCALAR_RATE * lr * math.sqrt(1 - beta ** ((self.steps + 1) // SIZE_PERIOD))
        growth = -rate * self.size_grads.sum(dim=0) / (self.size_grad_power.sqrt() + EPSILON)
        growth = growth.masked_fill(self.owners.is_scalar | (self.rms < MIN_RMS), 0.0)
        return torch.minimum(growth.clamp(-MAX_SIZE_STEP, MAX_SIZE_STEP), (MAX_RMS - self.rms) / self.rms)

    def _update(self, lr: float, growth: Tensor | None) -> None:
        correction = 1 - BETA2 ** (self.steps + 1)
        root_correction = math.sqrt(correction) if correction < 0.99 else 1.0
        rates = self.rms.clamp(min=MIN_RMS) * (-(1 - BETA1) * lr * self.clip_factor * root_correction)
        power_rate, epsilon = (1 - BETA2) * self.clip_factor**2, EPSILON * root_correction
        if self.is_compiled:
            size_rates = torch.zeros_like(rates) if growth is None else (1 - BETA1) * growth
            buffers = _rows_varying(self.values, self.grads, self.grad_power, self.momentum, self.owners.of_rows)
            scalars = upload(torch.tensor([power_rate, epsilon]), rates.device)
            compiled(_update_rows)(*buffers, *_rows_varying(rates, size_rates), scalars)
            return
        per_row = torch.stack([rates] if growth is None else [rates, (1 - BETA1) * growth])[:, self.owners.of_rows]
        for values, grads, power, momentum, rate, *size_rate in self._blocks(
            self.values, self.grads, self.grad_power, self.momentum, *per_row
        ):
            power.mul_(BETA2).addcmul_(grads, grads, value=power_rate)
            direction = power.sqrt().add_(epsilon)
            torch.div(grads, direction, out=direction)
            momentum.mul_(BETA1).addcmul_(direction, rate)
            if size_rate:
                momentum.addcmul_(values, size_rate[0])
            values += momentum


def _rows_varying(*tensors: Tensor) -> list[Tensor]:
    """`data` hides that they are views of larger buffers, so that every group shares one compiled function."""
    return [varying(tensor.data, 0) for tensor in tensors]


def _row_sums(values: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    return (grads * grads).sum(dim=1), (values * grads).sum(dim=1)


def _update_rows(
    values: Tensor,
    grads: Tensor,
    power: Tensor,
    momentum: Tensor,
    owners: Tensor,
    rates: Tensor,
    size_rates: Tensor,
    scalars: Tensor,
) -> None:
    """The loop of `ScaledAdam._update` as one kernel, which reads and writes each buffer once."""
    power_rate, epsilon = scalars
    power.copy_(BETA2 * power + power_rate * grads * grads)
    momentum.copy_(BETA1 * momentum + rates[owners] * grads / (power.sqrt() + epsilon) + size_rates[owners] * values)
    values += momentum
