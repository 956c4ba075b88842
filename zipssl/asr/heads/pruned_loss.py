"""The pruned transducer loss (Kuang et al., 2022), in torch.

A cheap additive joiner is summed over the whole lattice. Its posteriors pick a few tokens for each frame, and the real
joiner runs only there. Axes: B utterances, T frames, U tokens, V vocabulary, J the joiner's width. Blank is id 0.
Anything with a V axis is made a chunk at a time and made again in the backward pass, so memory does not grow with V.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from zipssl.asr.heads.chunks import WHOLE, Chunk, map_chunks
from zipssl.asr.heads.lattice import Paths, Recursion, length_mask, sum_paths, torch_recursion

# Elements in a chunk's widest tensor: small enough for a CPU's cache and allocator, large enough to keep a GPU busy.
CPU_CHUNK_ELEMENTS = 1 << 22
GPU_CHUNK_ELEMENTS = 1 << 25
_NODE_STEP = 8  # A GPU's fast matrix products need every side to be a multiple of this.


class Projection(NamedTuple):
    """A linear map to the vocabulary. It runs in the precision of its weights."""

    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight, self.bias)


@dataclass(frozen=True)
class Targets:
    """The tokens (B, U), padded with 0, and each utterance's lattice size.

    The lengths are on the host, so that whatever follows from them is known without a wait for the device.
    """

    tokens: Tensor
    token_lengths: Tensor
    frame_lengths: Tensor

    @cached_property
    def on_device(self) -> Targets:
        """With the lengths where the tokens are."""
        return Targets(self.tokens, *_upload(torch.stack([self.token_lengths, self.frame_lengths]), self.tokens))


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

        def score(frames: Tensor, predicted: Tensor, tokens: Tensor, token_lengths: Tensor, *weights: Tensor) -> Tensor:
            am, lm = Projection(*weights[:2])(frames).float(), Projection(*weights[2:])(predicted).float()
            unigram = _own_unigram(lm, token_lengths) if self.am_scale else None
            return torch.cat(self.smoothed_scores(am, lm, tokens, unigram), dim=1)

        targets = targets.on_device
        batch, num_rows = predicted.shape[:2]
        step = _chunk_size(frames, max(frames.shape[1], num_rows) * self.vocab_size)
        utterances = [slice(first, min(first + step, batch)) for first in range(0, batch, step)]
        chunks = [Chunk(rows, [rows] * 4 + [WHOLE] * 4) for rows in utterances]
        scores = map_chunks(score, chunks, frames, predicted, targets.tokens, targets.token_lengths, *am_proj, *lm_proj)
        symbol, blank = scores.split([num_rows - 1, num_rows], dim=1)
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
        """(B,), on the host: the tokens kept per frame, raised where the range could not otherwise reach the last."""
        needed = torch.div(targets.token_lengths - 1, targets.frame_lengths.clamp(min=1), rounding_mode="trunc") + 2
        return torch.minimum(needed.clamp(min=self.prune_range), targets.token_lengths + 1)

    def pruned(
        self, frames: Tensor, predicted: Tensor, targets: Targets, starts: Tensor, widths: Tensor, output: Projection
    ) -> Tensor:
        """(B,): the log-sum over kept nodes. Logits are output(tanh(frames (B, T, J) + predicted (B, U + 1, J)))."""
        batch, num_frames, num_rows = frames.shape[0], frames.shape[1], predicted.shape[1]
        widest = int(widths.max())
        kept = length_mask(targets.frame_lengths, num_frames)[:, :, None] & length_mask(widths, widest)[:, None, :]
        utterance, frame, offset = kept.nonzero(as_tuple=True)
        flat_frame = utterance * num_frames + frame
        step = _chunk_size(frames, min(widest, self.prune_range) * max(self.vocab_size, frames.shape[2]))
        bounds = torch.searchsorted(flat_frame, torch.arange(0, batch * num_frames + step, step)).tolist()
        listed = [frame, flat_frame, flat_frame % step, utterance * num_rows + offset, offset == widths[utterance] - 1]
        frame, flat_frame, chunk_frame, row_less_start, is_top = _upload(torch.stack(listed), frames)

        row = row_less_start + starts.flatten()[flat_frame]
        token = functional.pad(targets.tokens, (0, 1)).flatten()[row]
        chunks = []
        for index in range(len(bounds) - 1):
            nodes, own_frames = slice(bounds[index], bounds[index + 1]), slice(index * step, (index + 1) * step)
            chunks.append(Chunk(nodes, [own_frames, WHOLE, nodes, nodes, nodes, WHOLE, WHOLE]))
        flat = frames.flatten(0, 1), predicted.flatten(0, 1)
        scores = map_chunks(_node_scores, chunks, *flat, chunk_frame, row, token, *output)

        # A row's kept nodes are one run of frames. So it is enough to forbid the symbol arcs that leave the range:
        # no complete path can then use a blank outside it.
        place = row * num_frames + frame
        blank = scores.new_zeros(batch * num_rows * num_frames).scatter(0, place, scores[:, 0])
        climbs = scores[:, 1].masked_fill(is_top.bool(), -torch.inf)
        symbol = torch.full_like(blank, -torch.inf).scatter(0, place, climbs)
        symbol, blank = symbol.view(batch, num_rows, num_frames)[:, :-1], blank.view(batch, num_rows, num_frames)
        targets = targets.on_device
        return sum_paths(symbol, blank, targets.frame_lengths, targets.token_lengths, self.recursion).log_sum


def prune_starts(paths: Paths, targets: Targets, widths: Tensor) -> Tensor:
    """(B, T): the first token position kept at each frame; a complete path always runs through the ranges."""
    _, num_rows, num_frames = paths.blank_occupancy.shape
    targets, widths = targets.on_device, _upload(widths, targets.tokens)
    last_start = (targets.token_lengths + 1 - widths).clamp(min=0)[:, None]
    below = functional.pad(paths.blank_occupancy.cumsum(1), (0, 0, 1, 0))
    ends = (torch.arange(num_rows, device=widths.device) + widths[:, None]).clamp(max=num_rows)
    inside = below.gather(1, ends[:, :, None].expand(-1, -1, num_frames)) - below[:, :-1]
    merit = inside - functional.pad(paths.symbol_occupancy, (0, 0, 1, 0))
    # All ranges that hold the whole posterior tie. Rounding makes the lowest of them win, whatever the batch.
    merit = (merit * 1e9).round().masked_fill(~length_mask(last_start[:, 0] + 1, num_rows)[:, :, None], -torch.inf)
    starts = torch.where(length_mask(targets.frame_lengths - 1, num_frames), merit.argmax(1), last_start)
    # Make the starts never fall, and never rise by more than a range can climb in one frame.
    starts = starts.flip(1).cummin(1).values.flip(1)
    steepest = (widths[:, None] - 1) * torch.arange(num_frames, device=widths.device)
    return (starts - steepest).flip(1).cummax(1).values.flip(1).clamp(max=0) + steepest


def _own_unigram(lm: Tensor, token_lengths: Tensor) -> Tensor:
    positions = length_mask(token_lengths + 1, lm.shape[1])[:, :, None]
    return (lm.softmax(2) * positions).sum(1) / positions.sum(1)


def _node_scores(
    frames: Tensor, predicted: Tensor, frame: Tensor, row: Tensor, token: Tensor, *output: Tensor
) -> Tensor:
    """(nodes, 2): the log-probabilities of the blank and of the next token."""
    count = len(frame)
    frame, row, token = functional.pad(torch.stack([frame, row, token]), (0, -count % _NODE_STEP))
    # In fp32, so that the gradient of a row, which sums over many frames, is too.
    summed = frames.float().index_select(0, frame) + predicted.float().index_select(0, row)
    log_probs = Projection(*output)(summed.tanh_()).log_softmax(1, dtype=torch.float32)
    return log_probs.gather(1, functional.pad(token[:, None], (1, 0)))[:count]


def _upload(tensor: Tensor, like: Tensor) -> Tensor:
    """A copy of `zipssl.devices.upload`, since this module must run alone on Python 3.9, to be compared with k2."""
    return (tensor.pin_memory() if like.is_cuda else tensor).to(like.device, non_blocking=True)


def _chunk_size(like: Tensor, elements_per_item: int) -> int:
    elements = CPU_CHUNK_ELEMENTS if like.device.type == "cpu" else GPU_CHUNK_ELEMENTS
    return max(elements // max(elements_per_item, 1), 1)
