"""Evaluate a function a chunk at a time, and again in the backward pass, so that only one chunk's tensors ever exist.

torch's own checkpointing keeps a graph for every chunk. Those small objects fragment the C heap, and the process then
grows by about the size of all the chunks together. Here nothing outlives its chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple  # noqa: TID251 (for autograd's `ctx`; our alias needs a newer Python than 3.9)

import torch
from torch import Tensor

WHOLE = slice(None)


class Chunk(NamedTuple):
    output_rows: slice
    input_rows: Sequence[slice]  # One for each input.


def map_chunks(function: Callable[..., Tensor], chunks: Sequence[Chunk], *inputs: Tensor) -> Tensor:
    """The chunks' results, concatenated. `function` runs without autocast, and only `inputs` get gradients."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return function(*inputs) if len(chunks) == 1 else _Chunked.apply(function, chunks, *inputs)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], chunks: Sequence[Chunk], *inputs: Tensor) -> Tensor:
        ctx.function, ctx.chunks = function, chunks
        ctx.save_for_backward(*inputs)
        first = function(*_select(inputs, chunks[0]))
        output = first.new_empty(chunks[-1].output_rows.stop, *first.shape[1:])
        output[chunks[0].output_rows] = first
        for chunk in chunks[1:]:
            output[chunk.output_rows] = function(*_select(inputs, chunk))
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach() for tensor in ctx.saved_tensors]
        wanted = [index for index in range(len(inputs)) if ctx.needs_input_grad[2 + index]]
        sums = {index: torch.zeros_like(inputs[index], dtype=torch.float32) for index in wanted}

        def add(chunk: Chunk) -> None:  # a function, so that its tensors are freed before the next chunk
            parts = _select(inputs, chunk)
            leaves = [parts[index].requires_grad_() for index in wanted]
            with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
                found = torch.autograd.grad(ctx.function(*parts), leaves, grads[0][chunk.output_rows])
            for position, index in enumerate(wanted):
                sums[index][chunk.input_rows[index]].add_(found[position])

        for chunk in ctx.chunks:
            add(chunk)
        return None, None, *(sums.get(index) for index in range(len(inputs)))


def _select(inputs: Sequence[Tensor], chunk: Chunk) -> list[Tensor]:
    return [tensor[chunk.input_rows[index]] for index, tensor in enumerate(inputs)]
