"""Attention weights and their three users. Heads come first, as (H * B, T, size), so head 0 is one contiguous piece.

Each user's share of the weights' gradient is a product `output_grad @ values.mT`. The users hand back those thin
factors, so that the T x T gradient is written once, not three times and then summed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.models.zipformer.fast.site import Site

_MAX_QUERY_BLOCKS = 8
# Attention weights times layer width. Below this a CPU does the products in fp32: they take a few milliseconds,
# less than generating bf16 kernels for yet another batch size and length would.
_SMALL_ATTENTION = 40_000_000


class Factors(NamedTuple):
    output_grad: Tensor
    values: Tensor


def attention_weights(site: Site, x: Tensor, num_heads: int) -> Tensor:
    batch_size, num_frames, _ = x.shape
    is_small = x.numel() * num_heads * num_frames < _SMALL_ATTENTION
    dtype = torch.promote_types(x.dtype, torch.float32) if is_small else x.dtype
    position_dim = site.parameters["linear_pos.weight"].shape[0]
    projected = site.linear("in_proj", x)
    query_dim = (projected.shape[2] - position_dim) // 2
    queries, keys, position_queries = projected.split([query_dim, query_dim, position_dim], dim=2)
    site.watch("keys", keys)
    queries, keys = _split_heads(queries, num_heads, dtype), _split_heads(keys, num_heads, dtype)

    scores, key_bias = queries.new_empty(num_heads, batch_size, num_frames, num_frames), site.timeline.key_bias
    if site.draws.ignore_positions:
        scores.copy_(key_bias[:, 0])
    else:
        by_key = _position_scores(site, position_queries.to(dtype), num_heads)
        torch.add(by_key, key_bias, out=scores.view(by_key.shape))
    site.watch("scores", scores.transpose(0, 1))
    weights = scores.flatten(0, 1).baddbmm_(queries, keys.mT).softmax(dim=2)
    site.saved.update(head_queries=queries, head_keys=keys, weights=weights)
    return weights


def attention_weights_backward(site: Site, grad: Tensor, all_heads: list[Factors], first_head: Factors | None) -> None:
    batch_size, weights = grad.shape[0], site.saved["weights"]
    output_grads, values = (torch.cat(parts, dim=2) for parts in zip(*all_heads, strict=True))
    weights_grad = output_grads.bmm(values.mT)
    if first_head:
        weights_grad[:batch_size].baddbmm_(first_head.output_grad, first_head.values.mT)
    scores_grad = torch.ops.aten._softmax_backward_data.default(weights_grad, weights, 2, weights.dtype)
    scores_grad = scores_grad.unflatten(0, (-1, batch_size))
    del weights_grad
    if site.fires("scores"):
        scores_grad = site.adjust("scores", scores_grad.transpose(0, 1)).transpose(0, 1).contiguous()

    if site.draws.ignore_positions:
        position_grad = grad.new_zeros(*grad.shape[:2], site.parameters["linear_pos.weight"].shape[0])
    else:
        position_grad = _position_scores_backward(site, scores_grad).to(grad.dtype)
    scores_grad = scores_grad.flatten(0, 1)
    queries_grad = _join_heads(scores_grad.bmm(site.saved["head_keys"]), batch_size, grad.dtype)
    keys_grad = _join_heads(_mix_backward(scores_grad, site.saved["head_queries"]), batch_size, grad.dtype)
    site.enter_backward(site.rows.join(queries_grad, site.adjust("keys", keys_grad), position_grad), grad)


def self_attention(site: Site, x: Tensor, weights: Tensor) -> Tensor:
    values = _split_heads(site.linear("in_proj", x), weights.shape[0] // x.shape[0], weights.dtype)
    site.saved["head_values"] = values
    return site.leave(_join_heads(weights.bmm(values), x.shape[0], x.dtype), x)


def self_attention_backward(site: Site, grad: Tensor, weights: Tensor) -> Factors:
    mixed_grad = _split_heads(site.leave_backward(grad), weights.shape[0] // grad.shape[0], weights.dtype)
    site.enter_backward(_join_heads(_mix_backward(weights, mixed_grad), grad.shape[0], grad.dtype), grad)
    return Factors(mixed_grad, site.saved["head_values"])


def nonlin_attention(site: Site, x: Tensor, weights: Tensor) -> Tensor:
    gate, values, output_gate = site.linear("in_proj", x).chunk(3, dim=2)
    squashed = gate.contiguous().tanh()
    if site.fires("gate"):
        site.saved["gate"] = gate
    else:  # The values keep that memory alive in any case.
        squashed = gate.copy_(squashed)
    if site.draws.uniform_attention:
        mixed = (values * squashed * site.timeline.shares).sum(dim=1, keepdim=True)
    else:
        mixed = weights[: x.shape[0]].bmm((values * squashed).to(weights.dtype)).to(x.dtype)
    site.saved.update(values=values, output_gate=output_gate, squashed=squashed, mixed=mixed)
    x = site.leave(mixed * output_gate, x)
    del site.saved["out_proj"]  # One product brings it back.
    return x


def nonlin_attention_backward(site: Site, grad: Tensor, weights: Tensor) -> Factors | None:
    values, squashed = site.saved["values"], site.saved["squashed"]
    site.saved["out_proj"] = site.rows.matrix(site.saved["mixed"] * site.saved["output_gate"])
    hidden_grad = site.leave_backward(grad)
    mixed_grad, factors = hidden_grad * site.saved["output_gate"], None
    if site.draws.uniform_attention:
        gated_grad = site.timeline.shares * mixed_grad.sum(dim=1, keepdim=True)
    else:
        factors = Factors(mixed_grad.to(weights.dtype), (values * squashed).to(weights.dtype))
        gated_grad = weights[: grad.shape[0]].mT.bmm(factors.output_grad).to(grad.dtype)
    gate_grad = site.adjust("gate", torch.ops.aten.tanh_backward.default(gated_grad * values, squashed))
    values_grad = site.adjust("values", gated_grad.mul_(squashed))
    site.enter_backward(site.rows.join(gate_grad, values_grad, hidden_grad.mul_(site.saved["mixed"])), grad)
    return factors


def _mix_backward(square: Tensor, thin: Tensor) -> Tensor:
    """`square.mT @ thin`, with the transposing left to the small side."""
    return thin.mT.bmm(square).mT


def _split_heads(x: Tensor, num_heads: int, dtype: torch.dtype) -> Tensor:
    heads = x.view(*x.shape[:2], num_heads, -1).permute(2, 0, 1, 3)
    return heads.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(0, 1)


def _join_heads(x: Tensor, batch_size: int, dtype: torch.dtype) -> Tensor:
    frames = x.view(-1, batch_size, *x.shape[1:]).permute(1, 2, 0, 3)
    return frames.to(dtype, memory_format=torch.contiguous_format, copy=True).flatten(2)


def _position_scores(site: Site, queries: Tensor, num_heads: int) -> Tensor:
    """The position term as a view, (H, B, blocks, C, T).

    All T queries together meet 2T offsets, but a block of C neighbours meets only T + C. So each block is multiplied
    by its own window of offsets, which nearly halves the work.
    """
    batch_size, num_frames, _ = queries.shape
    blocks = math.gcd(num_frames, _MAX_QUERY_BLOCKS)
    size = num_frames // blocks
    positions = functional.pad(site.timeline.positions.to(queries.dtype), (0, 0, 0, 1))
    windows = positions.unfold(0, num_frames + size, size).mT.flip(0).contiguous()
    keys = functional.linear(windows, site.parameters["linear_pos.weight"].to(queries.dtype))
    keys = _split_heads(keys, num_heads, queries.dtype)
    queries = queries.view(batch_size, blocks, size, num_heads, -1).permute(3, 1, 0, 2, 4)
    queries = queries.reshape(num_heads * blocks, batch_size * size, -1)
    site.saved.update(windows=windows, position_queries=queries, position_keys=keys)
    return _by_key(queries.bmm(keys.mT).view(num_heads, blocks, batch_size, size, -1))


def _position_scores_backward(site: Site, scores_grad: Tensor) -> Tensor:
    queries, keys = site.saved["position_queries"], site.saved["position_keys"]
    num_heads, batch_size, num_frames, _ = scores_grad.shape
    blocks = keys.shape[0] // num_heads
    by_offset = scores_grad.new_zeros(num_heads, blocks, batch_size, num_frames // blocks, keys.shape[1])
    _by_key(by_offset).copy_(scores_grad.unflatten(2, (blocks, -1)))
    by_offset = by_offset.view(keys.shape[0], -1, keys.shape[1])
    keys_grad = _join_heads(_mix_backward(by_offset, queries), blocks, keys.dtype)
    site.grads["linear_pos.weight"] = keys_grad.flatten(0, 1).T @ site.saved["windows"].flatten(0, 1)
    queries_grad = by_offset.bmm(keys).view(num_heads, blocks, batch_size, num_frames // blocks, -1)
    return queries_grad.permute(2, 1, 3, 0, 4).reshape(batch_size, num_frames, -1)


def _by_key(by_offset: Tensor) -> Tensor:
    """View (H, blocks, B, C, T + C) as (H, B, blocks, C, T): each query's row starts one offset before the last's."""
    num_heads, blocks, batch_size, size, width = by_offset.shape
    head, block, utterance, _, _ = by_offset.stride()
    shape = (num_heads, batch_size, blocks, size, width - size)
    return by_offset.as_strided(shape, (head, utterance, block, width - 1, 1), size - 1)
