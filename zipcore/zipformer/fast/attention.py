"""Attention weights and their three users. Heads come first, as (H * B, T, size), so head 0 is one contiguous piece.

Each user's share of the weights' gradient is a product `output_grad @ values.mT`. The users hand back those thin
factors, so that the T x T gradient is written once, not three times and then summed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from zipcore.zipformer.fast.site import Site
from zipcore.zipformer.shapes import join_channels

_MAX_QUERY_BLOCKS = 8


class Factors(NamedTuple):
    output_grad: Tensor
    values: Tensor


def attention_weights(site: Site, x: Tensor, num_heads: int) -> Tensor:
    batch_size, num_frames, _ = x.shape
    position_dim = len(site.parameters["linear_pos.weight"])
    projected = site.linear("in_proj", x)
    query_dim = (projected.shape[2] - position_dim) // 2
    queries, keys, position_queries = projected.split([query_dim, query_dim, position_dim], dim=2)
    site.watch("keys", keys)
    queries, keys = _split_heads(queries, num_heads), _split_heads(keys, num_heads)

    scores = x.new_empty(num_heads, batch_size, num_frames, num_frames)
    if site.draws.ignore_positions:
        scores.copy_(site.timeline.key_bias[:, 0])
    else:
        by_key = _position_scores(site, position_queries, num_heads)
        torch.add(by_key, site.timeline.key_bias, out=scores.view(by_key.shape))
    site.watch("scores", scores.transpose(0, 1))
    weights = scores.flatten(0, 1).baddbmm_(queries, keys.mT).softmax(dim=2)
    site.saved.update(head_queries=queries, head_keys=keys, weights=weights)
    return weights


def attention_weights_backward(site: Site, grad: Tensor, all_heads: list[Factors], first_head: Factors | None) -> None:
    batch_size, weights = len(grad), site.saved["weights"]
    output_grads, values = (torch.cat(parts, dim=2) for parts in zip(*all_heads, strict=True))
    weights_grad = output_grads @ values.mT
    if first_head:
        weights_grad[:batch_size].baddbmm_(first_head.output_grad, first_head.values.mT)
    scores_grad = torch._softmax_backward_data(weights_grad, weights, 2, weights.dtype).unflatten(0, (-1, batch_size))
    del weights_grad
    scores_grad = site.adjust("scores", scores_grad.transpose(0, 1)).transpose(0, 1).contiguous()

    if site.draws.ignore_positions:
        position_grad = grad.new_zeros(*grad.shape[:2], len(site.parameters["linear_pos.weight"]))
    else:
        position_grad = _position_scores_backward(site, scores_grad)
    scores_grad = scores_grad.flatten(0, 1)
    queries_grad = _join_heads(scores_grad @ site.saved["head_keys"], batch_size)
    keys_grad = _join_heads(_mix_backward(scores_grad, site.saved["head_queries"]), batch_size)
    site.enter_backward(join_channels(queries_grad, site.adjust("keys", keys_grad), position_grad), grad)


def self_attention(site: Site, x: Tensor, weights: Tensor) -> Tensor:
    values = site.saved["head_values"] = _split_heads(site.linear("in_proj", x), len(weights) // len(x))
    return site.leave(_join_heads(weights @ values, len(x)), x)


def self_attention_backward(site: Site, grad: Tensor, weights: Tensor) -> Factors:
    mixed_grad = _split_heads(site.leave_backward(grad), len(weights) // len(grad))
    site.enter_backward(_join_heads(_mix_backward(weights, mixed_grad), len(grad)), grad)
    return Factors(mixed_grad, site.saved["head_values"])


def nonlin_attention(site: Site, x: Tensor, weights: Tensor) -> Tensor:
    projected = site.linear("in_proj", x)
    gate, values, output_gate = projected.chunk(3, dim=2)
    site.watch("gate", gate)
    squashed = gate.contiguous().tanh()
    if site.draws.uniform_attention:
        mixed = (values * squashed * _uniform_weights(site)).sum(dim=1, keepdim=True)
    else:
        mixed = weights[: len(x)] @ (values * squashed)
    site.saved.update(values=values, output_gate=output_gate, squashed=squashed, mixed=mixed)
    return site.leave(mixed * output_gate, x)


def nonlin_attention_backward(site: Site, grad: Tensor, weights: Tensor) -> Factors | None:
    values, squashed, uniform = site.saved["values"], site.saved["squashed"], site.draws.uniform_attention
    hidden_grad = site.leave_backward(grad)
    mixed_grad = hidden_grad * site.saved["output_gate"]
    if uniform:
        gated_grad = _uniform_weights(site) * mixed_grad.sum(dim=1, keepdim=True)
    else:
        gated_grad = weights[: len(grad)].mT @ mixed_grad
    gate_grad = site.adjust("gate", torch.ops.aten.tanh_backward.default(gated_grad * values, squashed))
    values_grad = site.adjust("values", gated_grad.mul_(squashed))
    site.enter_backward(join_channels(gate_grad, values_grad, hidden_grad.mul_(site.saved["mixed"])), grad)
    return None if uniform else Factors(mixed_grad, values * squashed)


def _uniform_weights(site: Site) -> Tensor:
    """(B, T, 1), over the keys."""
    return site.timeline.key_bias[:, 0].softmax(dim=2).mT


def _mix_backward(square: Tensor, thin: Tensor) -> Tensor:
    """`square.mT @ thin`, with the transposing left to the small side."""
    return (thin.mT @ square).mT


def _split_heads(x: Tensor, num_heads: int) -> Tensor:
    return x.unflatten(2, (num_heads, -1)).permute(2, 0, 1, 3).contiguous().flatten(0, 1)


def _join_heads(x: Tensor, batch_size: int) -> Tensor:
    return x.unflatten(0, (-1, batch_size)).permute(1, 2, 0, 3).contiguous().flatten(2)


def _position_scores(site: Site, queries: Tensor, num_heads: int) -> Tensor:
    """The position term as a view, (H, B, blocks, C, T).

    All T queries together meet 2T offsets, but a block of C neighbours meets only T + C. So each block is multiplied
    by its own window of offsets, which nearly halves the work.
    """
    batch_size, num_frames, _ = queries.shape
    blocks = math.gcd(num_frames, _MAX_QUERY_BLOCKS)
    size = num_frames // blocks
    windows = functional.pad(site.timeline.positions, (0, 0, 0, 1)).unfold(0, num_frames + size, size).mT.flip(0)
    keys = _split_heads(site.linear("linear_pos", windows), num_heads)
    queries = queries.view(batch_size, blocks, size, num_heads, -1).permute(3, 1, 0, 2, 4)
    queries = queries.reshape(num_heads * blocks, batch_size * size, -1)
    site.saved.update(position_queries=queries, position_keys=keys)
    return _by_key((queries @ keys.mT).view(num_heads, blocks, batch_size, size, -1))


def _position_scores_backward(site: Site, scores_grad: Tensor) -> Tensor:
    queries, keys = site.saved["position_queries"], site.saved["position_keys"]
    num_heads, batch_size, num_frames, _ = scores_grad.shape
    blocks = len(keys) // num_heads
    by_offset = scores_grad.new_zeros(num_heads, blocks, batch_size, num_frames // blocks, keys.shape[1])
    _by_key(by_offset).copy_(scores_grad.unflatten(2, (blocks, -1)))
    by_offset = by_offset.view(len(keys), -1, keys.shape[1])
    site.note_linear_grads("linear_pos", _join_heads(_mix_backward(by_offset, queries), blocks))
    queries_grad = (by_offset @ keys).view(num_heads, blocks, batch_size, num_frames // blocks, -1)
    return queries_grad.permute(2, 1, 3, 0, 4).reshape(batch_size, num_frames, -1)


def _by_key(by_offset: Tensor) -> Tensor:
    """View (H, blocks, B, C, T + C) as (H, B, blocks, C, T): each query's row starts one offset before the last's."""
    num_heads, blocks, batch_size, size, width = by_offset.shape
    head, block, utterance, _, _ = by_offset.stride()
    shape = (num_heads, batch_size, blocks, size, width - size)
    return by_offset.as_strided(shape, (head, utterance, block, width - 1, 1), size - 1)
