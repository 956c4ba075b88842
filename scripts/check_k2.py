"""Compare the pruned transducer loss, on both back ends, with the real k2. Run from the root of the checkout:

    pip install k2==1.23.4 torch==1.13.1 'numpy<2'    # under Python 3.9, the last that k2 has such a wheel for
    python -m scripts.check_k2    # in a conda environment, with LD_LIBRARY_PATH=$CONDA_PREFIX/lib

k2 gets one utterance at a time, since it takes the unigram and the range over its whole batch. We get them together.
Where two ranges hold the same posterior, rounding picks one. So ranges are compared by the posterior that they hold,
and the pruned losses are compared on our ranges.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import k2
import torch
from torch import Tensor, nn

from zipssl.asr.heads.lattice import Recursion, k2_recursion, length_mask, torch_recursion
from zipssl.asr.heads.pruned_loss import Projection, PrunedLoss, Targets, prune_starts

TOLERANCE = 1e-4
# (frames, tokens) of each utterance.
SHAPES = [(16, 8), (13, 5), (9, 2), (5, 7), (2, 10), (1, 3), (60, 25), (120, 30)]
Setting = tuple[int, float, float]  # The range, lm_scale and am_scale.
SETTINGS = [(5, 0.25, 0.0), (3, 0.2, 0.1), (2, 0.0, 0.0)]


class LossInputs(NamedTuple):
    am: Tensor
    lm: Tensor
    frames: Tensor
    predicted: Tensor
    output: nn.Linear
    targets: Targets


def random_batch(shapes: list[tuple[int, int]], vocab_size: int, joiner_dim: int) -> LossInputs:
    frame_lengths, token_lengths = torch.tensor(shapes).T.contiguous()
    rows, num_frames, num_tokens = len(shapes), int(frame_lengths.max()), int(token_lengths.max())
    tokens = torch.randint(1, vocab_size, (rows, num_tokens)) * length_mask(token_lengths, num_tokens)
    am, lm, frames, predicted = (
        torch.randn(rows, length, dim, requires_grad=True)
        for dim in (vocab_size, joiner_dim)
        for length in (num_frames, num_tokens + 1)
    )
    output = nn.Linear(joiner_dim, vocab_size)
    return LossInputs(am, lm, frames, predicted, output, Targets(tokens, token_lengths, frame_lengths))


class LossOutputs(NamedTuple):
    losses: Tensor  # (2, B): simple and pruned.
    starts: Tensor  # (B, T): where its own ranges start.
    shortfall: float = 0.0  # The most by which a given range holds less posterior than k2's own.


def run_ours(batch: LossInputs, setting: Setting, recursion: Recursion) -> LossOutputs:
    loss = PrunedLoss(batch.am.shape[2], *setting, recursion)
    identity = Projection(torch.eye(loss.vocab_size), torch.zeros(loss.vocab_size))
    simple = loss.simple(batch.am, batch.lm, batch.targets, identity, identity)
    widths = loss.widths(batch.targets)
    starts = prune_starts(simple, batch.targets, widths)
    output = Projection(batch.output.weight, batch.output.bias)
    pruned = loss.pruned(batch.frames, batch.predicted, batch.targets, starts, widths, output)
    return LossOutputs(-torch.stack([simple.log_sum, pruned]), starts)


def run_k2(batch: LossInputs, setting: Setting, rows: slice = slice(None), starts: Tensor | None = None) -> LossOutputs:
    prune_range, lm_scale, am_scale = setting
    token_lengths, frame_lengths = batch.targets.token_lengths[rows], batch.targets.frame_lengths[rows]
    num_tokens = int(token_lengths.max())
    num_frames = max(int(frame_lengths.max()), num_tokens)  # k2 insists on that much, if only as padding.
    tokens, origin = batch.targets.tokens[rows, :num_tokens], torch.zeros_like(frame_lengths)
    boundary = torch.stack([origin, origin, token_lengths, frame_lengths], dim=1)
    am, lm = batch.am[rows, :num_frames], batch.lm[rows, : num_tokens + 1]
    simple, occupancies = k2.rnnt_loss_smoothed(
        lm, am, tokens, 0, lm_scale, am_scale, boundary, reduction="none", return_grad=True
    )
    needed = int((torch.div(token_lengths - 1, frame_lengths, rounding_mode="trunc") + 2).max())
    ranges = own = k2.get_rnnt_prune_ranges(*occupancies, boundary, max(prune_range, needed))
    if starts is not None:
        ranges = own - own[:, :, :1] + starts[rows, :num_frames, None]
    held = [occupancies[1].transpose(1, 2).gather(2, each).sum(2) for each in (own, ranges)]
    kept = k2.do_rnnt_pruning(batch.frames[rows, :num_frames], batch.predicted[rows, : num_tokens + 1], ranges)
    logits = batch.output((kept[0] + kept[1]).tanh())
    pruned = k2.rnnt_loss_pruned(logits, tokens, ranges, 0, boundary, reduction="none")
    return LossOutputs(torch.stack([simple, pruned]), own[:, :, 0], float((held[0] - held[1]).max()))


def gradients(losses: Tensor, batch: LossInputs) -> tuple[Tensor, ...]:
    return torch.autograd.grad(losses.sum(), [*batch[:4], *batch.output.parameters()])


def differences(batch: LossInputs, setting: Setting, recursion: Recursion) -> Tensor:
    """In the losses, in the gradients relative to their largest, and in the posterior that the ranges hold."""
    ours = run_ours(batch, setting, recursion)
    alone = [run_k2(batch, setting, slice(row, row + 1), ours.starts) for row in range(len(SHAPES))]
    losses = torch.cat([each.losses for each in alone], dim=1)
    found, wanted = gradients(ours.losses, batch), gradients(losses, batch)
    in_gradients = max((found[index] - each).abs().max() / each.abs().max() for index, each in enumerate(wanted))
    return torch.tensor([(ours.losses / losses - 1).abs().max(), in_gradients, max(each.shortfall for each in alone)])


def median_seconds(run: Callable[[], LossOutputs], batch: LossInputs) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        gradients(run().losses, batch)
        times.append(time.process_time() - started)
    return statistics.median(times)


def main() -> None:
    torch.manual_seed(0)
    cases = [(random_batch(SHAPES, 30, 16), setting) for setting in SETTINGS * 5]
    timed = random_batch([(375, 60)] * 8, 500, 512)
    k2_s, agrees = median_seconds(partial(run_k2, timed, SETTINGS[0]), timed), True
    for name, recursion in (("torch", torch_recursion), ("k2", k2_recursion)):
        worst = torch.stack([differences(*case, recursion) for case in cases]).amax(0)
        agrees = agrees and bool((worst < TOLERANCE).all())
        ratio = median_seconds(partial(run_ours, timed, SETTINGS[0], recursion), timed) / k2_s
        print(
            f"{name} back end: loss {worst[0]:.1e}, gradient {worst[1]:.1e}, range {worst[2]:.1e}, time x {ratio:.2f}"
        )
    sys.exit(0 if agrees else "The differences from k2 are too large.")


if __name__ == "__main__":
    main()
