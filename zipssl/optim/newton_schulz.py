"""The matrix step of Muon and Rubik: an iteration that takes a matrix's singular values towards 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

Quintic = tuple[float, float, float]  # (a, b, c): a step maps each singular value s to a s + b s^3 + c s^5


def orthogonalise(x: Tensor, steps: Sequence[Quintic], share_grams: bool = False) -> Tensor:
    """`x` is a matrix or a batch of them, no taller than wide, with singular values of at most 1.

    With `share_grams`, several steps are composed on the small matrix x x', and applied to `x` at once. That saves a
    third of the arithmetic at four times as many columns as rows, but squares the rounding error, so it needs fp32.
    """
    if share_grams:  # Starting again midway keeps the error's gain near 1e3. All five steps would make it 1e6.
        return _compose(_compose(x, steps[: len(steps) // 2]), steps[len(steps) // 2 :])
    add_product = torch.addmm if x.ndim == 2 else torch.baddbmm
    for a, b, c in steps:
        gram = x @ x.mT
        x = add_product(x, add_product(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _compose(x: Tensor, steps: Sequence[Quintic]) -> Tensor:
    gram, total = x @ x.mT, None
    for index, (a, b, c) in enumerate(steps):
        factor = (gram @ gram).mul_(c).add_(gram, alpha=b)
        factor.diagonal(dim1=-2, dim2=-1).add_(a)
        total = factor if total is None else factor @ total
        if index < len(steps) - 1:
            gram = factor @ gram @ factor
    return x if total is None else total @ x
