"""The attention weights and the three modules that use them. Tensors are (H * B, T, size), so head 0 is contiguous.

Each module's part of the weights' gradient is `output_grad @ values.mT`. The modules return those two factors, so
that the T x T gradient is written once, rather than three times and then summed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.models.zipformer.fast.tape import ModuleTape

_MAX_QUERY_BLOCKS = 8
# Attention weights times layer width. Below this a CPU does the products in fp32: they take a few milliseconds,
# less than generating bf16 kernels for yet another batch size and length would.
_SMALL_ATTENTION = 40_000_000


class GradFactors(NamedTuple):
    output_grad: Tensor
    values: Tensor


def attention_weights(tape: ModuleTape, x: Tensor, num_heads: int) -> Tensor:
    batch_size, num_frames, _ = x.shape
    is_small = x.numel() * num_heads * num_frames < _SMALL_ATTENTION
    dtype = torch.promote_types(x.dtype, torch.float32) if is_small else x.dtype
    position_dim = tape.parameters["linear_pos.weight"].shape[0]
    projected = tape.linear("in_proj", x)
    query_dim = (projected.shape[2] - position_dim) // 2
    queries, keys, position_queries = projected.split([query_dim, query_dim, position_dim], dim=2)
    tape.save_if_fired("keys", keys)
    queries, keys = _split_heads(queries, num_heads, dtype), _split_heads(keys, num_heads, dtype)

    scores, info = queries.new_empty(num_heads, batch_size, num_frames, num_frames), tape.frame_info
    # The penalty also acts on the scores that chunks hide, so it must see them as they were.
    hides_late = info.chunks is not None and tape.fires("scores")
    key_bias = info.key_bias if hides_late else info.score_bias()
    if tape.draws.ignore_positions:
        scores.copy_(key_bias[:, 0])
    else:
        by_key = _position_scores(tape, position_queries.to(dtype), num_heads)
        key_bias = key_bias if key_bias.shape[2] == 1 else key_bias.view(by_key.shape[1:])
        torch.add(by_key, key_bias, out=scores.view(by_key.shape))
    tape.save_if_fired("scores", scores.transpose(0, 1))
    scores.flatten(0, 1).baddbmm_(queries, keys.mT)
    weights = (scores + info.score_bias()[:, 0] if hides_late else scores).flatten(0, 1).softmax(dim=2)
    tape.saved.update(head_queries=queries, head_keys=keys, weights=weights)
    return weights


def attention_weights_backward(
    tape: ModuleTape, grad: Tensor, all_heads: list[GradFactors], first_head: GradFactors | None
) -> None:
    batch_size, weights = grad.shape[0], tape.saved["weights"]
    output_grads, values = (torch.cat(parts, dim=2) for parts in zip(*all_heads, strict=True))
    weights_grad = output_grads.bmm(values.mT)
    if first_head:
        weights_grad[:batch_size].baddbmm_(first_head.output_grad, first_head.values.mT)
    scores_grad = torch.ops.aten._softmax_backward_data.default(weights_grad, weights, 2, weights.dtype)
    scores_grad = scores_grad.unflatten(0, (-1, batch_size))
    del weights_grad
    if tape.fires("scores"):
        scores_grad = tape.adjust("scores", scores_grad.transpose(0, 1)).transpose(0, 1).contiguous()

    if tape.draws.ignore_positions:
        position_grad = grad.new_zeros(*grad.shape[:2], tape.parameters["linear_pos.weight"].shape[0])
    else:
        position_grad = _position_scores_backward(tape, scores_grad).to(grad.dtype)
    scores_grad = scores_grad.flatten(0, 1)
    queries_grad = _join_heads(scores_grad.bmm(tape.saved["head_keys"]), batch_size, grad.dtype)
    keys_grad = _join_heads(_mix_backward(scores_grad, tape.saved["head_queries"]), batch_size, grad.dtype)
    tape.in_proj_backward(tape.rows.join(queries_grad, tape.adjust("keys", keys_grad), position_grad), grad)


def self_attention(tape: ModuleTape, x: Tensor, weights: Tensor) -> Tensor:
    values = _split_heads(tape.linear("in_proj", x), weights.shape[0] // x.shape[0], weights.dtype)
    tape.saved["head_values"] = values
    return tape.add_branch(_join_heads(weights.bmm(values), x.shape[0], x.dtype), x)


def self_attention_backward(tape: ModuleTape, grad: Tensor, weights: Tensor) -> GradFactors:
    mixed_grad = _split_heads(tape.out_proj_backward(grad), weights.shape[0] // grad.shape[0], weights.dtype)
    tape.in_proj_backward(_join_heads(_mix_backward(weights, mixed_grad), grad.shape[0], grad.dtype), grad)
    return GradFactors(mixed_grad, tape.saved["head_values"])


def nonlin_attention(tape: ModuleTape, x: Tensor, weights: Tensor) -> Tensor:
    gate, values, output_gate = tape.linear("in_proj", x).chunk(3, dim=2)
    squashed = gate.contiguous().tanh()
    if tape.fires("gate"):
        tape.saved["gate"] = gate
    else:  # Reuse the gate's memory, which the saved values keep alive anyway.
        squashed = gate.copy_(squashed)
    if tape.draws.uniform_attention and tape.frame_info.chunks:
        mixed = tape.frame_info.chunks.mean_weights.bmm(values * squashed)
    elif tape.draws.uniform_attention:
        mixed = (values * squashed * tape.frame_info.mean_weights).sum(dim=1, keepdim=True)
    else:
        mixed = weights[: x.shape[0]].bmm((values * squashed).to(weights.dtype)).to(x.dtype)
    tape.saved.update(values=values, output_gate=output_gate, squashed=squashed, mixed=mixed)
    x = tape.add_branch(mixed * output_gate, x)
    del tape.saved["out_proj"]  # The backward pass recomputes it with one multiplication.
    return x


def nonlin_attention_backward(tape: ModuleTape, grad: Tensor, weights: Tensor) -> GradFactors | None:
    values, squashed = tape.saved["values"], tape.saved["squashed"]
    tape.saved["out_proj"] = tape.rows.matrix(tape.saved["mixed"] * tape.saved["output_gate"])
    hidden_grad = tape.out_proj_backward(grad)
    mixed_grad, factors = hidden_grad * tape.saved["output_gate"], None
    if tape.draws.uniform_attention and tape.frame_info.chunks:
        gated_grad = tape.frame_info.chunks.mean_weights.mT.bmm(mixed_grad)
    elif tape.draws.uniform_attention:
        gated_grad = tape.frame_info.mean_weights * mixed_grad.sum(dim=1, keepdim=True)
    else:
        factors = GradFactors(mixed_grad.to(weights.dtype), (values * squashed).to(weights.dtype))
        gated_grad = weights[: grad.shape[0]].mT.bmm(factors.output_grad).to(grad.dtype)
    gate_grad = tape.adjust("gate", torch.ops.aten.tanh_backward.default(gated_grad * values, squashed))
    values_grad = tape.adjust("values", gated_grad.mul_(squashed))
    tape.in_proj_backward(tape.rows.join(gate_grad, values_grad, hidden_grad.mul_(tape.saved["mixed"])), grad)
    return factors


def _mix_backward(square: Tensor, thin: Tensor) -> Tensor:
    """`square.mT @ thin`, transposing only the small matrix."""
    return thin.mT.bmm(square).mT


def _split_heads(x: Tensor, num_heads: int, dtype: torch.dtype) -> Tensor:
    heads = x.view(*x.shape[:2], num_heads, -1).permute(2, 0, 1, 3)
    return heads.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(0, 1)


def _join_heads(x: Tensor, batch_size: int, dtype: torch.dtype) -> Tensor:
    frames = x.view(-1, batch_size, *x.shape[1:]).permute(1, 2, 0, 3)
    return frames.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(2)


def _position_scores(tape: ModuleTape, queries: Tensor, num_heads: int) -> Tensor:
    """The position term as a view, (H, B, blocks, C, T).

    All T queries together meet 2T offsets, but a block of C neighbours meets only T + C. So each block is multiplied
    by its own window of offsets, which nearly halves the work.
    """
    batch_size, num_frames, _ = queries.shape
    blocks = math.gcd(num_frames, _MAX_QUERY_BLOCKS)
    size = num_frames // blocks
    positions = functional.pad(tape.frame_info.positions.to(queries.dtype), (0, 0, 0, 1))
    windows = positions.unfold(0, num_frames + size, size).mT.flip(0).contiguous()
    keys = functional.linear(windows, tape.parameters["linear_pos.weight"].to(queries.dtype))
    keys = _split_heads(keys, num_heads, queries.dtype)
    queries = queries.view(batch_size, blocks, size, num_heads, -1).permute(3, 1, 0, 2, 4)
    queries = queries.reshape(num_heads * blocks, batch_size * size, -1)
    tape.saved.update(windows=windows, position_queries=queries, position_keys=keys)
    return _by_key(queries.bmm(keys.mT).view(num_heads, blocks, batch_size, size, -1))


def _position_scores_backward(tape: ModuleTape, scores_grad: Tensor) -> Tensor:
    queries, keys = tape.saved["position_queries"], tape.saved["position_keys"]
    num_heads, batch_size, num_frames, _ = scores_grad.shape
    blocks = keys.shape[0] // num_heads
    by_offset = scores_grad.new_zeros(num_heads, blocks, batch_size, num_frames // blocks, keys.shape[1])
    _by_key(by_offset).copy_(scores_grad.unflatten(2, (blocks, -1)))
    by_offset = by_offset.view(keys.shape[0], -1, keys.shape[1])
    keys_grad = _join_heads(_mix_backward(by_offset, queries), blocks, keys.dtype)
    tape.grads["linear_pos.weight"] = keys_grad.flatten(0, 1).T @ tape.saved["windows"].flatten(0, 1)
    queries_grad = by_offset.bmm(keys).view(num_heads, blocks, batch_size, num_frames // blocks, -1)
    return queries_grad.permute(2, 1, 3, 0, 4).reshape(batch_size, num_frames, -1)


def _by_key(by_offset: Tensor) -> Tensor:
    """View (H, blocks, B, C, T + C) as (H, B, blocks, C, T): each query's row starts one offset before the last's."""
    num_heads, blocks, batch_size, size, width = by_offset.shape
    head, block, utterance, _, _ = by_offset.stride()
    shape = (num_heads, batch_size, blocks, size, width - size)
    return by_offset.as_strided(shape, (head, utterance, block, width - 1, 1), size - 1)
