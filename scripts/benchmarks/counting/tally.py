"""What is counted, and counting it for the operators that run outside compiled code."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias  # noqa: TID251

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zipssl.models.shapes import TENSOR_CORE_STEP

TorchInternal: TypeAlias = Any  # a value from the dispatcher or from Inductor, which have no usable types
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")
_OVERWRITES = ("copy_", "zero_", "fill_", "_foreach_copy_")  # these do not read what they write
_IGNORES_INPUT = ("new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like")
_GATHERS = ("index", "index_select", "gather", "embedding")
_TENSORS_PER_LAUNCH = 64  # of a _foreach_ operator with two lists
_DATA_DEPENDENT_SIZES = ("nonzero", "masked_select", "repeat_interleave", "_unique2")


@dataclass
class Tally:
    audio_s: float = 0.0
    kernels: Counter[str] = field(default_factory=Counter)  # by kind
    bytes: Counter[str] = field(default_factory=Counter)
    syncs: int = 0
    products: int = 0
    unaligned_products: int = 0
    compilations: int = 0

    def add(self, kind: str, kernels: int, num_bytes: int) -> None:
        self.kernels[kind] += kernels
        self.bytes[kind] += num_bytes

    def add_product(self, sides: Iterable[int]) -> None:
        self.products += 1
        self.unaligned_products += any(side % TENSOR_CORE_STEP for side in sides)


class Counting(TorchDispatchMode):
    """An operator on the device that is neither a view nor an allocation is a kernel, and touches each operand once."""

    def __init__(self, read: Callable[[Tensor], Tensor]) -> None:
        """`read` makes up the values that the host gets when it reads a tensor."""
        super().__init__()
        self.tally, self._read = Tally(), read

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, function: TorchInternal, types: object, args: Sequence[TorchInternal] = (), kwargs: TorchInternal = None
    ) -> object:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if name == "_to_copy" and first is not None and first.is_meta and str(kwargs.get("device")) == "cpu":
            self.tally.syncs += 1
            return self._read(first)
        if name == "_local_scalar_dense" and args[0].is_meta:
            self.tally.syncs += 1
            return self._read(args[0]).item()
        result = function(*args, **kwargs)
        inputs, outputs = _on_device((args, kwargs)), _on_device(result)
        if function.is_view or name in _ALLOCATIONS or not (inputs or outputs):
            return result
        if name in ("_to_copy", "copy_"):
            source, is_async = args[name == "copy_"], kwargs.get("non_blocking") or args[2:] == (True,)
            self.tally.syncs += source.is_cpu and source.ndim > 0 and not is_async
        self.tally.syncs += name in _DATA_DEPENDENT_SIZES and "output_size" not in kwargs
        if name in PRODUCTS:
            self.tally.add_product([*args[-2].shape[-2:], args[-1].shape[-1]])
        kernels = -(-len(args[0]) // _TENSORS_PER_LAUNCH) if name.startswith("_foreach") else 1
        self.tally.add(f"eager {name}", kernels, _traffic(name, inputs, outputs))
        return result


def _on_device(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


def _traffic(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name in _OVERWRITES:
        return sum(map(_bytes, inputs))
    if name in _IGNORES_INPUT:
        return sum(map(_bytes, outputs))
    if name in _GATHERS:
        return sum(map(_bytes, inputs[1:])) + min(_bytes(inputs[0]), _bytes(outputs[0])) + _bytes(outputs[0])
    if name == "index_put_":
        return sum(map(_bytes, inputs[1:])) + _bytes(inputs[-1])
    return sum(map(_bytes, [*{id(tensor): tensor for tensor in inputs}.values(), *outputs]))


def _bytes(tensor: Tensor) -> int:
    """A view that repeats its values, by broadcasting or by windows that overlap, reads each once."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return min(tensor.numel(), span) * tensor.itemsize
