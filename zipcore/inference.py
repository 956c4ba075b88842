"""What decoding and teachers share on a GPU."""

from contextlib import AbstractContextManager, nullcontext

import torch

from zipcore.devices import without_tf32

# Waveform convolutions in fp32 take most: about 25 MB for a second of audio, and so 40% of the memory.
_BATCH_S_PER_GIB = 15
_LONGEST_BATCH_S = 1000  # their first output then still has under 2^31 values


def gpu_batch_s(device: torch.device) -> float:
    """Padded seconds for one forward pass without gradients."""
    return min(_BATCH_S_PER_GIB * torch.cuda.get_device_properties(device).total_memory / 2**30, _LONGEST_BATCH_S)


def true_fp32(device: torch.device) -> AbstractContextManager[None]:
    return without_tf32() if device.type == "cuda" else nullcontext()
