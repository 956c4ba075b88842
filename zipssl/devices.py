"""Uploads that do not wait for the device, its arithmetic precision, and its batch size for inference."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

# Waveform convolutions in fp32 need about 25 MB for a second of audio, so this fills 40% of the memory.
_BATCH_S_PER_GIB = 15
_LONGEST_BATCH_S = 1000  # keeps the first convolution's output under 2^31 values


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
    backends = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    backends = [backend for backend in backends if backend.fp32_precision == "tf32"]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend in backends:
            backend.fp32_precision = "tf32"


def true_fp32(device: torch.device) -> AbstractContextManager[None]:
    return without_tf32() if device.type == "cuda" else nullcontext()


def gpu_batch_s(device: torch.device) -> float:
    """Padded seconds for one forward pass without gradients."""
    return min(_BATCH_S_PER_GIB * torch.cuda.get_device_properties(device).total_memory / 2**30, _LONGEST_BATCH_S)
