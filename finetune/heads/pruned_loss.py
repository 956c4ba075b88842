"""The pruned transducer loss (Kuang et al., 2022), in torch.

A cheap additive joiner is summed over the whole lattice. Its posteriors pick a few tokens for each frame, and the real
joiner runs only there. Axes: B utterances, T frames, U tokens, V vocabulary, J the joiner's width. Blank is id 0.
Anything with a V axis is made a chunk at a time and made again in the backward pass, so memory does not grow with V.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from finetune.heads.lattice import Paths, Recursion, length_mask, sum_paths, torch_recursion

# Elements in a chunk's widest tensor: small enough for a CPU's cache and allocator, large enough to keep a GPU busy.
CPU_CHUNK_ELEMENTS = 1 << 22
GPU_CHUNK_ELEMENTS = 1 << 25

Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Targets:
    """The tokens (B, U), padded with 0, and each utterance's lattice size."""

    tokens: Tensor
    token_lengths: Tensor
    frame_lengths: Tensor


@dataclass(frozen=True)
class PrunedLoss:
    """Both stages of the loss. Nothing in an utterance's loss depends on the others in its batch."""

    vocab_size: int
    prune_range: int = 5
    lm_scale: float = 0.25
    am_scale: float = 0.0
    recursion: Recursion = torch_recursion

    def simple(
        self, frames: Tensor, predicted: Tensor, targets: Targets, am_proj: Projection, lm_proj: Projection
    ) -> Paths:
        """The smoothed lattice of am_proj(frames) + lm_proj(predicted)."""

        def score(frames: Tensor, predicted: Tensor, tokens: Tensor, token_lengths: Tensor) -> tuple[Tensor, Tensor]:
            am, lm = am_proj(frames).float(), lm_proj(predicted).float()
            with torch.autocast(am.device.type, enabled=False):
                return self.smoothed_scores(am, lm, tokens, _own_unigram(lm, token_lengths) if self.am_scale else None)

        rows = _chunk_size(frames, max(frames.shape[1], predicted.shape[1]) * self.vocab_size)
        parts = [tensor.split(rows) for tensor in (frames, predicted, targets.tokens, targets.token_lengths)]
        scores = _map_chunks(score, [[part[index] for part in parts] for index in range(len(parts[0]))])
        symbol, blank = torch.cat([pair[0] for pair in scores]), torch.cat([pair[1] for pair in scores])
        return sum_paths(symbol, blank, targets.frame_lengths, targets.token_lengths, self.recursion)

    def smoothed_scores(self, am: Tensor, lm: Tensor, tokens: Tensor, unigram: Tensor | None) -> tuple[Tensor, Tensor]:
        """Symbol and blank scores from am (B, T, V), lm (B, U + 1, V) and the unigram (B, V) that am_scale needs."""
        tiny = torch.finfo(am.dtype).tiny
        am, lm = am - am.detach().amax(2, keepdim=True), lm.log_softmax(2)
        am_weights, joint_scale = am.exp(), 1 - self.lm_scale - self.am_scale
        # log sum_v exp(am[t, v] + lm[u, v]) is a matrix product, so no (T, U, V) tensor is needed.
        normaliser = joint_scale * (lm.exp() @ am_weights.transpose(1, 2) + tiny).log()
        am, lm = (1 - self.lm_scale) * am, (1 - self.am_scale) * lm
        if unigram is not None:
            normaliser = normaliser + self.am_scale * (unigram[:, None] @ am_weights.transpose(1, 2) + tiny).log()
            lm = lm + self.am_scale * (unigram[:, None] + tiny).log()
        am_symbol = am.gather(2, tokens[:, None, :].expand(-1, am.shape[1], -1)).transpose(1, 2)
        symbol = am_symbol + lm[:, :-1].gather(2, tokens[:, :, None]) - normaliser[:, :-1]
        blank = am[:, None, :, 0] + lm[:, :, :1] - normaliser
        return symbol, blank

    def widths(self, targets: Targets) -> Tensor:
        """(B,): the tokens kept per frame, raised where the range could not otherwise climb to the last token."""
        needed = torch.div(targets.token_lengths - 1, targets.frame_lengths.clamp(min=1), rounding_mode="trunc") + 2
        return torch.minimum(needed.clamp(min=self.prune_range), targets.token_lengths + 1)

    def pruned(
        self, frames: Tensor, predicted: Tensor, targets: Targets, starts: Tensor, widths: Tensor, join: Projection
    ) -> Tensor:
        """(B,): the log-sum over the kept nodes, whose logits are join(frames (B, T, J) + predicted (B, U + 1, J))."""
        batch, num_frames, num_rows = frames.shape[0], frames.shape[1], predicted.shape[1]
        widest = int(widths.max())
        kept = length_mask(targets.frame_lengths, num_frames)[:, :, None] & length_mask(widths, widest)[:, None, :]
        utterance, frame, offset = kept.nonzero(as_tuple=True)
        row = utterance * num_rows + starts[utterance, frame] + offset
        token = functional.pad(targets.tokens, (0, 1)).flatten()[row]

        flat_frame = utterance * num_frames + frame
        step = _chunk_size(frames, min(widest, self.prune_range) * max(self.vocab_size, frames.shape[2]))
        edges = torch.searchsorted(flat_frame, torch.arange(0, batch * num_frames + step, step, device=frames.device))
        bounds, chunks = edges.tolist(), []
        flat_predicted = predicted.float().flatten(0, 1)
        for index, chunk in enumerate(frames.float().flatten(0, 1).split(step)):
            nodes = slice(bounds[index], bounds[index + 1])
            chunks.append([chunk, flat_predicted, flat_frame[nodes] - index * step, row[nodes], token[nodes]])
        scores = torch.cat(_map_chunks(partial(_node_scores, join), chunks))

        # A row's kept nodes are one run of frames. So it is enough to forbid the symbol arcs that leave the range:
        # no complete path can then use a blank outside it.
        place = row * num_frames + frame
        blank = scores.new_zeros(batch * num_rows * num_frames).scatter(0, place, scores[:, 0])
        climbs = scores[:, 1].masked_fill(offset == widths[utterance] - 1, -torch.inf)
        symbol = torch.full_like(blank, -torch.inf).scatter(0, place, climbs)
        symbol, blank = symbol.view(batch, num_rows, num_frames)[:, :-1], blank.view(batch, num_rows, num_frames)
        return sum_paths(symbol, blank, targets.frame_lengths, targets.token_lengths, self.recursion).log_sum


def prune_starts(paths: Paths, targets: Targets, widths: Tensor) -> Tensor:
    """(B, T): the first token position kept at each frame; a complete path always runs through the ranges."""
    _, num_rows, num_frames = paths.blank_occupancy.shape
    last_start = (targets.token_lengths + 1 - widths).clamp(min=0)[:, None]
    below = functional.pad(paths.blank_occupancy.cumsum(1), (0, 0, 1, 0))
    ends = (torch.arange(num_rows, device=widths.device) + widths[:, None]).clamp(max=num_rows)
    inside = below.gather(1, ends[:, :, None].expand(-1, -1, num_frames)) - below[:, :-1]
    merit = inside - functional.pad(paths.symbol_occupancy, (0, 0, 1, 0))
    # Ranges that hold the whole posterior tie. Rounding makes the lowest win, not the noise of the batch's arithmetic.
    merit = (merit * 1e9).round().masked_fill(~length_mask(last_start[:, 0] + 1, num_rows)[:, :, None], -torch.inf)
    starts = torch.where(length_mask(targets.frame_lengths - 1, num_frames), merit.argmax(1), last_start)
    starts = starts.flip(1).cummin(1).values.flip(1)
    steepest = (widths[:, None] - 1) * torch.arange(num_frames, device=widths.device)
    return (starts - steepest).flip(1).cummax(1).values.flip(1).clamp(max=0) + steepest


def _own_unigram(lm: Tensor, token_lengths: Tensor) -> Tensor:
    positions = length_mask(token_lengths + 1, lm.shape[1])[:, :, None]
    return (lm.softmax(2) * positions).sum(1) / positions.sum(1)


def _node_scores(
    join: Projection, frames: Tensor, predicted: Tensor, frame: Tensor, row: Tensor, token: Tensor
) -> Tensor:
    """(nodes, 2): the log-probabilities of the blank and of the next token."""
    logits = join(frames.index_select(0, frame) + predicted.index_select(0, row))
    return logits.log_softmax(1, dtype=torch.float32).gather(1, torch.stack([torch.zeros_like(token), token], dim=1))


def _chunk_size(like: Tensor, elements_per_item: int) -> int:
    return max((GPU_CHUNK_ELEMENTS if like.is_cuda else CPU_CHUNK_ELEMENTS) // max(elements_per_item, 1), 1)


def _map_chunks(function: Callable[..., Any], chunks: Sequence[Sequence[Tensor]]) -> list[Any]:
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return [function(*chunk) for chunk in chunks]
    return [checkpoint(function, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
