"""Moving tensors to a device without waiting for it, and choosing the precision of its arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the GPU's queue; one from pinned memory does not."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device, non_blocking=tensor.is_cpu)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN's fp32 convolutions use TF32 by default. Its error of 1e-3 is too large for a reference."""
    backends: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    backends = [backend for backend in backends if backend.fp32_precision == "tf32"]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend in backends:
            backend.fp32_precision = "tf32"
