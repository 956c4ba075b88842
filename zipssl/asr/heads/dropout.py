"""Dropout whose draws depend only on the micro-batch's seed, as the encoder's do."""

import torch
from torch import Tensor

from zipssl.models.regularisers import Regularisation

RATE = 0.1


def dropout(x: Tensor, now: Regularisation | None, site: str) -> Tensor:
    """Each `site` in the model has a random stream of its own."""
    if now is None:
        return x
    generator = torch.Generator(x.device).manual_seed(now.stream(site).getrandbits(63))
    return x * torch.rand(x.shape, generator=generator, device=x.device).ge_(RATE).div_(1 - RATE).to(x.dtype)
