"""What training adds to the loss, and what it does to an update's gradient. Neither changes the forward pass.

Every penalty is (B, T, 1), a term for each frame that depends only on the frame's own utterance.
"""

import torch
from torch import Tensor

from zipssl.models.autograd import AutogradContext
from zipssl.models.regularisers import TINY, Regularisation

_EARLY_WEIGHT, _LATE_WEIGHT, _EARLY_TICKS = 0.05, 0.0125, 2000
_ORTHOGONALITY = 40.0


def penalty_weight(now: Regularisation) -> float:
    """For all layers together, and for each of the encoder's output frames."""
    return (_EARLY_WEIGHT if now.clock < _EARLY_TICKS else _LATE_WEIGHT) * now.loss_scale


def offset_penalty(offset: Tensor) -> Tensor:
    return offset.float().square().mean(dim=2, keepdim=True).clamp(min=1).sqrt() - 1


def gate_penalty(gates: Tensor) -> Tensor:
    return 0.002 * (gates.abs() - 2).relu().sum(dim=2, keepdim=True, dtype=torch.float32)


def score_penalty(scores: Tensor, weights: Tensor) -> Tensor:
    """On the mean size of the scores that a query attends to. Both are (B, H, T, T)."""
    sizes = (weights * scores.abs()).sum(dim=3, keepdim=True, dtype=torch.float32)
    return 0.01 / 8 * (sizes - 8).relu().mean(dim=1)


def correlation_penalty(x: Tensor, valid: Tensor) -> Tensor:
    """On the mean squared cosine between frames, which is high if they all lie in a few directions. T must be even.

    icefall pairs a batch's even utterances with its odd ones, which would make the run depend on the micro-batches.
    This pairs each utterance's even frames with its odd ones.
    """
    scales = valid * x.float().square().sum(dim=2, keepdim=True).clamp(min=TINY).rsqrt()
    even, odd = (x * scales).to(x.dtype).unflatten(1, (-1, 2)).unbind(2)
    counts = valid.unflatten(1, (-1, 2)).sum(dim=1)
    squares = (even @ odd.mT).float().square().sum(dim=(1, 2), keepdim=True)
    return 2 * (squares / (counts[:, :1] * counts[:, 1:]).clamp(min=1) - 0.25).relu()


def penalised(x: Tensor, penalty: Tensor) -> Tensor:
    """Return `x`. A backward pass through it acts as if the sum of `penalty` had been added to the loss."""
    return _Penalised.apply(x, penalty.sum())


class _Penalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, x: Tensor, penalty: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: AutogradContext, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)


def steer_to_orthogonal_(grad: Tensor, matrix: Tensor) -> None:
    """Add a gradient, in proportion to the one that is there, which makes the rows of `matrix` orthonormal."""
    excess = torch.addmm(matrix, matrix @ matrix.T, matrix, beta=-1)
    grad.addcmul_(excess, grad.abs().mean(), value=_ORTHOGONALITY)
