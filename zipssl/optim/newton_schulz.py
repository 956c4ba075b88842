"""The matrix step of Muon and Rubik: an iteration that takes a matrix's singular values towards 1."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Quintic = tuple[float, float, float]  # (a, b, c): a step maps each singular value s to a s + b s^3 + c s^5
_BAND_ROWS = 128  # of a symmetric product; fewer would slow the multiplication down


def orthogonalise(x: Tensor, steps: Sequence[Quintic], share_grams: bool = False) -> Tensor:
    """`x` is a matrix or a batch of them, no taller than wide, with singular values of at most 1.

    With `share_grams`, several steps are composed on the small matrix x x', and applied to `x` at once. That saves a
    third of the arithmetic at four times as many columns as rows, but squares the rounding error, so it needs fp32.
    """
    if x.ndim == 3 and _is_banded(x):  # One large matrix at a time stays in a CPU's cache.
        result = torch.empty_like(x)
        for matrix, out in zip(x, result, strict=True):
            out.copy_(orthogonalise(matrix, steps, share_grams))
        return result
    if share_grams:  # Starting again midway keeps the error's gain near 1e3. All five steps would make it 1e6.
        return _compose(_compose(x, steps[: len(steps) // 2]), steps[len(steps) // 2 :])
    for a, b, c in steps:
        x = _add_product(x, _polynomial(_symmetric_product(x, x.mT), b, c), x, beta=a)
    return x


def shares_pay(x: Tensor) -> bool:
    """Whether `share_grams` saves arithmetic."""
    return 2 * x.shape[-1] > 3 * x.shape[-2] or _is_banded(x)


def _is_banded(x: Tensor) -> bool:
    return x.is_cpu and x.shape[-2] >= 2 * _BAND_ROWS


def _compose(x: Tensor, steps: Sequence[Quintic]) -> Tensor:
    """Every small matrix here is a polynomial of the first, so their products are symmetric."""
    gram, total = _symmetric_product(x, x.mT), None
    for index, (a, b, c) in enumerate(steps):
        factor = _polynomial(gram, b, c)
        factor.diagonal(dim1=-2, dim2=-1).add_(a)
        total = factor if total is None else _symmetric_product(factor, total)
        if index < len(steps) - 1:
            gram = _symmetric_product(_symmetric_product(factor, gram), factor)
    return x if total is None else total @ x


def _add_product(x: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float = 1) -> Tensor:
    return (torch.addmm if x.ndim == 2 else torch.baddbmm)(x, left, right, beta=beta, alpha=alpha)


def _polynomial(gram: Tensor, b: float, c: float) -> Tensor:
    """b G + c G^2, rounded once, since the two terms nearly cancel."""
    if not _is_banded(gram):
        return _add_product(gram, gram, gram, beta=b, alpha=c)
    return _in_bands(gram, lambda rows, end: torch.addmm(gram[rows, :end], gram[rows], gram[:end].T, beta=b, alpha=c))


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, which must be symmetric."""
    return _in_bands(left, lambda rows, end: left[rows] @ right[:, :end]) if _is_banded(left) else left @ right


def _in_bands(like: Tensor, band_of: Callable[[slice, int], Tensor]) -> Tensor:
    """A symmetric matrix with as many rows as `like`. Each band is computed up to the diagonal, and mirrored."""
    result = like.new_empty(len(like), len(like))
    for start in range(0, len(like), _BAND_ROWS):
        end = start + _BAND_ROWS
        band = result[start:end, :end] = band_of(slice(start, end), end)
        result[:start, start:end] = band[:, :start].T
    return result
