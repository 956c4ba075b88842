"""The device, the precision and the threads."""

import os
import resource
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from zipssl.devices import upload
from zipssl.errors import UserError
from zipssl.messages import format_count
from zipssl.train.distributed import RankGroup
from zipssl.train.settings import TrainingSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device_type(settings: TrainingSettings, local_ranks: int) -> str:
    num_gpus = torch.cuda.device_count()  # unlike is_available(), this leaves CUDA usable after a fork
    if settings.device == "cpu" or (settings.device == "auto" and not num_gpus):
        return "cpu"
    if local_ranks > num_gpus:
        raise UserError(
            f"this needs {format_count(local_ranks, 'GPU')}, one for each rank, and this host has {num_gpus}",
            f"Give --world-size {num_gpus}; with --batch-duration the run stays the same"
            if num_gpus
            else "Give --device cpu",
        )
    return "cuda"


def takes_gpu_path(settings: TrainingSettings) -> bool:
    """Whether the run is on a GPU, or rehearses that code on a CPU with `--compile 1`."""
    return bool(settings.compile) or settings.device == "cuda" or choose_device_type(settings, 0) == "cuda"


class Hardware:
    def __init__(self, settings: TrainingSettings, device_type: str, ranks: RankGroup, host_threads: int) -> None:
        self.device = torch.device("cuda", ranks.local_rank) if device_type == "cuda" else torch.device("cpu")
        self.local_ranks = ranks.local_size
        self._copy_stream = None
        self.compiles = device_type == "cuda" if settings.compile is None else settings.compile
        if settings.deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(settings.deterministic)
        # OMP_NUM_THREADS is for each rank. Without it, the ranks divide the host's threads.
        torch.set_num_threads(
            host_threads if "OMP_NUM_THREADS" in os.environ else max(1, host_threads // ranks.local_size)
        )
        if device_type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is deterministic only with this
            torch.cuda.set_device(self.device)
            self._copy_stream = torch.cuda.Stream()
        else:
            torch.set_flush_denormal(True)
        self.precision: str = "fp16" if settings.use_fp16 else settings.precision
        if self.precision == "auto":
            self.precision = best_precision(device_type)

    def agree_on_precision(self, ranks: RankGroup) -> None:
        """All ranks must use one precision, as their gradients are summed at one loss scale. Take what all support."""
        if len(offered := set(ranks.gather(self.precision))) > 1:
            self.precision = "fp32" if "fp32" in offered else "fp16"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def memory_bytes(self) -> int:
        """The GPU's total memory, or this rank's share of the host's. Unlike free memory, it is stable across runs."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
        for name in ("memory.max", "memory/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
        share_bytes, address_limit = min(limits) // self.local_ranks, resource.getrlimit(resource.RLIMIT_AS)[0]
        return min(share_bytes, address_limit) if address_limit > 0 else share_bytes

    def upload(self, arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
        """Arrays named `*_lengths` stay on the host, where reading them costs no wait for the device.

        On a GPU the copies are on their own stream, so they overlap the micro-batch before.
        """
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        moving = [name for name in tensors if not name.endswith("_lengths")]
        if self._copy_stream is None:
            return tensors | {name: upload(tensors[name], self.device) for name in moving}
        with torch.cuda.stream(self._copy_stream):
            tensors |= {name: upload(tensors[name], self.device) for name in moving}
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        for name in moving:
            tensors[name].record_stream(torch.cuda.current_stream())
        return tensors

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def best_precision(device_type: str) -> str:
    if device_type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(info.read_text().split())


def is_out_of_memory(error: BaseException) -> bool:
    phrases: tuple[str, ...] = ("can't allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")
    phrases += ("unable to find an engine",)  # cuDNN, when no algorithm has room for its workspace
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(phrase in str(error) for phrase in phrases)
