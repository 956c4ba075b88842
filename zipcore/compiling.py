"""The settings that everything is compiled with."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_MOST_VARIANTS = 64  # of one function: torch's default of 8 is fewer than the stacks and precisions of a process


@cache
def compiled(function: Callable[..., T], all_sizes_vary: bool = False) -> Callable[..., T]:
    """Only the sizes that `varying` marks may change without compiling again, unless `all_sizes_vary`."""
    from torch.fx.experimental import _config as shape_config

    compiled_function = torch.compile(function, fullgraph=True, dynamic=all_sizes_vary, options=_inductor_options())
    dynamo_settings = {"recompile_limit": _MOST_VARIANTS, "specialize_float": True}

    def call(*arguments: Any) -> T:
        # These are set for each call since they hold for one thread, and a GPU's backward pass has its own.
        with (
            torch._dynamo.config.patch(dynamo_settings),
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]  # equal sizes need not stay so
            torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True),
        ):
            return compiled_function(*arguments)

    return call


def varying(tensor: Tensor, *axes: int) -> Tensor:
    """Mark the axes whose sizes change between calls. They must be at least 2."""
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def describe_error(error: BaseException) -> str:
    """On one line, with the compiler's own error where torch has wrapped it."""
    cause = getattr(error, "inner_exception", error)
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"


def _inductor_options() -> dict[str, Any]:
    options = {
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
