"""Helpers for hand-written autograd functions and custom operators."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar  # noqa: TID251

import torch

# The `ctx` of a torch.autograd.Function. torch leaves it untyped, since each function adds attributes of its own.
AutogradContext: TypeAlias = Any

F = TypeVar("F", bound=Callable[..., object])
_LIBRARY = torch.library.Library("zipssl", "DEF")


def custom_op(signature: str, fake: Callable[..., object]) -> Callable[[F], F]:
    """Register `torch.ops.zipssl.NAME`, which `torch.compile` calls without tracing. `fake` gives the output shapes.

    `torch.library.custom_op` would add Python overhead to every call, and an update makes hundreds of them.
    """

    def register(function: F) -> F:
        name = _LIBRARY.define(function.__name__ + signature, tags=[torch.Tag.flexible_layout])
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"zipssl::{name}", fake, lib=_LIBRARY)
        return function

    return register
