"""`torch.compile` with the project's settings."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_MAX_VARIANTS = 64  # of one function: torch's default of 8 is fewer than the stacks and precisions of a process
_USERS_CACHE_TAG = os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG", "")
_this_thread = threading.local()


@cache
def compiled(function: Callable[..., T], all_sizes_vary: bool = False) -> Callable[..., T]:
    """Only the sizes that `varying` marks may change without compiling again, unless `all_sizes_vary`."""
    compiled_function = torch.compile(function, fullgraph=True, dynamic=all_sizes_vary, options={**_inductor_options()})

    def call(first: object, *others: object) -> T:
        if not getattr(_this_thread, "is_configured", False):
            _configure()
        # Kernels are tuned to the first sizes that they see, which the key of the cache on disk leaves out. A function
        # of tensors alone has one graph for every model, and `base` must not get the kernels of a small one.
        size_class = first.numel().bit_length() if isinstance(first, Tensor) else 0
        torch.compiler.config.cache_key_tag = f"{_USERS_CACHE_TAG}/{size_class}"
        return compiled_function(first, *others)

    return call


def _configure() -> None:
    """Newer versions of torch keep these settings per thread, and a GPU's backward pass runs in its own thread."""
    from torch.fx.experimental import _config as shape_config

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MAX_VARIANTS)
    torch._dynamo.config.specialize_float = True
    shape_config.use_duck_shape = False  # Sizes that are equal in the first batch need not stay so.
    torch._functorch.config.autograd_cache_allow_custom_autograd_functions = True
    _this_thread.is_configured = True


def varying(tensor: Tensor, *axes: int) -> Tensor:
    """Mark the axes whose sizes change between calls. They must be at least 2."""
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException | torch._dynamo.exc.FailOnRecompileLimitHit)


def describe_error(error: BaseException) -> str:
    """On one line, with the compiler's own error where torch has wrapped it."""
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"


def _inductor_options() -> dict[str, str | int | bool]:
    options: dict[str, str | int | bool] = {
        # Timing kernels to choose among them would let ranks, and a run and its resume, add in different orders.
        "triton.autotune_pointwise": False,
        "dynamic_scale_rblock": False,
        "shape_padding": False,
        # Whether this fusion is used depends on the sizes, so it would compile again as they change.
        "triton.mix_order_reduction": False,
        # These three let attention's scores, with their many inputs, fuse into the softmax and never be stored.
        "realize_acc_reads_threshold": 16,
        "realize_opcount_threshold": 100,
        "triton.tiling_prevents_reduction_fusion": False,
        "size_asserts": False,  # a check in Python before each kernel
    }
    known = torch._inductor.list_options()
    return {name: value for name, value in options.items() if name in known}
