"""The regularisers that need statistics of a tensor, in the form that compiles to the fewest kernels.

Each is compiled once for all sizes. `weights` (B, T, 1) sum to 1 over the valid frames, and are 0 in padding.
"""

from functools import lru_cache

import torch
from torch import Tensor

from zipssl.compiling import compiled
from zipssl.devices import upload
from zipssl.models.regularisers import TINY, Balancer, Regularisation, Rule, Whiten, widen_fp16


def balancer_line(rule: Balancer, x: Tensor, weights: Tensor, now: Regularisation) -> Tensor:
    """(2, channels): the offsets and the slopes."""
    with torch.autocast(x.device.type, enabled=False):
        # `data` hides which tensor each is a view of. Otherwise the compiler would recompile for each.
        return compiled(_line, all_sizes_vary=True)(
            x.data, weights.data, upload_settings(rule.limits(now), weights.device)
        )


def adjust_in_place(rule: Rule, x: Tensor, grad: Tensor, weights: Tensor, now: Regularisation) -> None:
    with torch.autocast(x.device.type, enabled=False):
        if isinstance(rule, Whiten):
            settings = upload_settings((now.value(rule.limit), rule.strength), x.device)
            compiled(_whiten_, all_sizes_vary=True)(x.data, grad.data, weights.data, settings, rule.groups)
        else:
            assert isinstance(rule, Balancer)
            limits = upload_settings(rule.limits(now), x.device)
            compiled(_balance_, all_sizes_vary=True)(x.data, grad.data, weights.data, limits)


def balanced_grad(x: Tensor, grad: Tensor, line: Tensor) -> Tensor:
    return (grad + grad.abs() * (line[0] + line[1] * x)).to(grad.dtype)


def _line(x: Tensor, weights: Tensor, limits: Tensor) -> Tensor:
    weighted = x * weights
    mean, power = weighted.sum((0, 1)), (weighted * x).sum((0, 1))
    return torch.stack(Balancer.coefficients(mean, power, limits.unbind(), x.dtype))


def _balance_(x: Tensor, grad: Tensor, weights: Tensor, limits: Tensor) -> None:
    grad.copy_(balanced_grad(x, grad, _line(x, weights, limits)))


def _whiten_(x: Tensor, grad: Tensor, weights: Tensor, settings: Tensor, groups: int) -> None:
    limit, strength = settings
    width = x.shape[2]
    centred = ((x - (x * weights).sum((0, 1))) * (weights > 0)).to(widen_fp16(x).dtype)
    frames = centred.flatten(0, 1).unflatten(1, (groups, -1)).transpose(0, 1)
    products = (frames.mT @ frames).to(weights.dtype)
    identity = torch.eye(products.shape[2], dtype=weights.dtype, device=x.device)
    # Every row recomputes the total of the row sums, so that this fuses into the kernel that scales the row.
    row_sums = (part.sum(2).flatten() for part in (products * identity, products * products))
    trace, squares = (sums.expand(*products.shape[:2], -1).sum(2, keepdim=True) for sums in row_sums)
    variance = (trace / width).clamp(min=TINY)
    metric = squares / variance / variance / width
    direction = frames @ (products / variance - metric * identity).to(frames.dtype)
    direction = direction.transpose(0, 1).reshape(x.shape)
    # Stacked, the two norms share their kernels.
    grad_norm, norm = torch.stack([grad.to(weights.dtype), direction.to(weights.dtype)]).square().sum((1, 2, 3)).sqrt()
    grad.copy_(grad + direction * (strength * (metric[0, 0, 0] >= limit) * grad_norm / norm.clamp(min=TINY)))


@lru_cache(maxsize=4096)
def upload_settings(settings: tuple[float | tuple[float, float], ...], device: torch.device) -> Tensor:
    """The layers share their rules, so one upload serves them all, and none is needed once the schedules settle."""
    return upload(torch.tensor(settings), device)
