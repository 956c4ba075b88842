"""What the meta device lacks of a GPU: generators, autocast and the CTC loss."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import ClassVar
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional


class _HostGenerator(torch.Generator):
    def __new__(cls, device: object = None) -> "_HostGenerator":
        return super().__new__(cls)


class _Autocast:
    """Only linear layers are narrowed. Other products outside the encoder stay in fp32, and count too many bytes."""

    dtypes: ClassVar[list[torch.dtype | None]] = [None]

    def __init__(self, device_type: str, dtype: torch.dtype | None = None, enabled: bool = True) -> None:
        self._dtype = dtype if enabled else None

    def __enter__(self) -> None:
        self.dtypes.append(self._dtype)

    def __exit__(self, *_: object) -> None:
        self.dtypes.pop()


def _ctc_loss(log_probs: Tensor, tokens: Tensor, frame_lengths: Tensor, token_lengths: Tensor, **_: object) -> Tensor:
    """torch's own loss would wait twice to read lengths that are on the device, so they must be on the host."""
    assert tokens.is_meta and frame_lengths.is_cpu and token_lengths.is_cpu
    return log_probs.sum(dim=(0, 2))


@contextmanager
def like_a_gpu() -> Iterator[None]:
    linear, autocast = functional.linear, torch.autocast
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def narrowing_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not torch.compiler.is_compiling() and (dtype := _Autocast.dtypes[-1]):
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        return linear(x, weight, bias)

    def on_meta(stand_in: Callable[..., object], real: Callable[..., object]) -> Callable[..., object]:
        return lambda *args, **options: (stand_in if args[:1] == ("meta",) else real)(*args, **options)

    with ExitStack() as stack:
        for owner, name, stand_in in (
            (torch, "Generator", _HostGenerator),
            (torch, "autocast", on_meta(_Autocast, autocast)),
            (torch, "is_autocast_enabled", on_meta(lambda _: _Autocast.dtypes[-1] is not None, is_enabled)),
            (torch, "get_autocast_dtype", on_meta(lambda _: _Autocast.dtypes[-1], get_dtype)),
            (functional, "linear", narrowing_linear),
            (functional, "ctc_loss", _ctc_loss),
        ):
            stack.enter_context(patch.object(owner, name, stand_in))
        yield
