"""Checks of the libraries, the disk, the devices and the links between them."""

import importlib
import importlib.metadata
import os
import platform
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from zipssl.devices import autocast, without_tf32
from zipssl.files import Json
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckFailed, CheckSkipped, Figures
from zipssl.train.checkpointing import ExpDir

_OLDEST_TORCH = "2.9"
# What the commands from prepare to transcribe import.
_LIBRARIES = (
    *("numpy", "scipy", "soundfile", "soxr", "faiss", "sklearn", "threadpoolctl"),
    *("sentencepiece", "kaldialign", "tensorboard", "msgspec", "regex"),
)
_TOLERANCES = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 2e-2}
_REDUCED_FLOATS = {"cuda": 95_000_000, "cpu": 4_000_000}  # on GPUs, as many as `base` has parameters
_REDUCTIONS = 5


def versions(context: CheckContext) -> Figures:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.__version__ < _OLDEST_TORCH:  # torch's version string compares numerically
        raise CheckFailed(f"torch is {torch.__version__}, and zipssl needs {_OLDEST_TORCH} or later")
    broken = []
    for name in _LIBRARIES:
        try:
            found[name] = str(getattr(importlib.import_module(name), "__version__", "present"))
        except (ImportError, OSError) as error:
            broken.append(f"{name} cannot be imported ({error})")
    if broken:
        raise CheckFailed("; ".join(broken))
    for name in ("zipssl", "triton"):  # a checkout need not be installed, and a CPU build of torch has no triton
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    if torch.version.cuda:
        found |= {"cuda": torch.version.cuda, "cudnn": str(torch.backends.cudnn.version())}
        if torch.distributed.is_nccl_available():
            found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def scratch(context: CheckContext) -> Figures:
    """A run locks its folder and renames files into it, which not every network file system allows."""
    folder, weights = ExpDir(context.own_folder / "scratch", "selftest"), torch.arange(1000.0)
    with folder.locked():
        save_checkpoint(folder.final_path, Checkpoint("selftest", {"weights": weights}, {}, {}))
        if not torch.equal(load_checkpoint(folder.final_path).model["weights"], weights):
            raise CheckFailed(f"a checkpoint in {folder.path} reads back with other weights")
    if context.settings.scratch_dir and not context.shared_folder:
        raise CheckFailed(f"the ranks do not all see the same folder at --scratch-dir {context.settings.scratch_dir}")
    return {"shared_by_all_ranks": context.shared_folder is not None}


def devices(context: CheckContext) -> Figures:
    device = context.hardware.device
    if (total := int(torch.arange(1000, device=device).sum())) != 499_500:
        raise CheckFailed(f"{device} adds the numbers below 1,000 to {total:,}")
    figures: dict[str, Json] = {"host": socket.gethostname(), "type": device.type, "threads": torch.get_num_threads()}
    if device.type == "cpu":
        memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return figures | {"name": f"CPU ({torch.backends.cpu.get_cpu_capability()})", "memory_gb": memory_bytes / 1e9}
    gpu = torch.cuda.get_device_properties(device)
    free_bytes, memory_bytes = torch.cuda.mem_get_info(device)
    return figures | {
        "name": gpu.name,
        "uuid": str(gpu.uuid),
        "capability": f"{gpu.major}.{gpu.minor}",
        "memory_gb": memory_bytes / 1e9,
        "free_gb": free_bytes / 1e9,
    }


def precision(context: CheckContext) -> Figures:
    """The device's arithmetic in the precision that training would take, against float64 on the host."""
    hardware, generator = context.hardware, torch.Generator().manual_seed(0)
    x, weight = torch.randn(4, 256, 256, generator=generator), torch.randn(256, 256, 3, generator=generator)
    operations: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "product": lambda x, weight: functional.linear(x, weight[:, :, 0].contiguous()),
        "convolution": functional.conv1d,
    }
    errors = {}
    for name, operation in operations.items():
        exact = operation(x.double(), weight.double())
        with without_tf32(), autocast(hardware.device, hardware.dtype):
            found = operation(x.to(hardware.device), weight.to(hardware.device))
        error = errors[f"{name}_error"] = float((found.cpu() - exact).norm() / exact.norm())
        if not error <= (allowed := _TOLERANCES[hardware.precision]):
            raise CheckFailed(
                f"a {name} in {hardware.precision} is off by {error:.2g}, and rounding explains {allowed:g}"
            )
    return {"precision": hardware.precision, **errors}


def all_reduce(context: CheckContext) -> Figures:
    if context.ranks.world_size == 1:
        raise CheckSkipped("there is one rank")
    ranks = context.joined_ranks
    # Small whole numbers add exactly in any order.
    pattern = (torch.arange(_REDUCED_FLOATS[context.device_type], device=context.hardware.device) % 7).float()
    expected = ranks.world_size * pattern + sum(range(ranks.world_size))
    times_s = []
    for _ in range(_REDUCTIONS):
        message = pattern + ranks.rank
        context.synchronize()
        ranks.barrier()
        started = time.perf_counter()
        ranks.all_reduce_(message)
        context.synchronize()
        times_s.append(time.perf_counter() - started)
        if wrong := int((message != expected).sum()):
            raise CheckFailed(f"the result is wrong in {wrong:,} of {len(message):,} sums")
    gb_per_s = pattern.nbytes / 1e9 / statistics.median(times_s)
    return {"backend": str(torch.distributed.get_backend()), "message_mb": pattern.nbytes / 1e6, "gb_per_s": gb_per_s}
