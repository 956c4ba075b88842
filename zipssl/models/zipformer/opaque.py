"""Operators that the compiler calls without looking into them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("zipssl", "DEF")


def opaque_operator(signature: str, empty_results: Callable[..., Any]) -> Callable[[Function], Function]:
    """Offer a function as `torch.ops.zipssl.NAME`, for tensors of any layout. `empty_results` gives their shapes.

    Unlike `torch.library.custom_op`, this puts no layers of Python around each call, and an update makes hundreds.
    """

    def register(function: Function) -> Function:
        name = _LIBRARY.define(function.__name__ + signature, tags=[torch.Tag.flexible_layout])
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"zipssl::{name}", empty_results, lib=_LIBRARY)
        return function

    return register
