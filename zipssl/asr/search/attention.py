"""Rescoring and greedy search with the attention decoder."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from zipssl.asr.heads.attention import BOUNDARY_ID, AttentionHead
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.asr.search.hypothesis import Hypothesis


def rescore(head: AttentionHead, frames: Tensor, hypotheses: list[Hypothesis], scale: float) -> Hypothesis:
    """The best of one utterance's hypotheses by their own score plus `scale` times the decoder's. `frames`: (T, D)."""
    rows = [torch.tensor(hypothesis.tokens, dtype=torch.long, device=frames.device) for hypothesis in hypotheses]
    token_lengths = torch.tensor([len(row) for row in rows], device=frames.device)
    targets = Targets(pad_sequence(rows, batch_first=True), token_lengths, token_lengths.new_tensor([len(frames)]))
    losses = head.loss(frames[None], targets, None, smoothing=0.0).tolist()
    rescored = [each._replace(score=each.score - scale * loss) for each, loss in zip(hypotheses, losses, strict=True)]
    return max(rescored, key=lambda hypothesis: hypothesis.score)


def greedy_batch(head: AttentionHead, frames: Tensor, lengths: Tensor, max_tokens: list[int]) -> list[Hypothesis]:
    """Generate until the end mark. A decoder can loop for ever, so each row also stops at its `max_tokens`."""
    tokens: list[list[int]] = [[] for _ in max_tokens]
    active = [row for row, most in enumerate(max_tokens) if most > 0]
    while active:
        rows = torch.tensor(active, device=frames.device)
        history = torch.tensor([tokens[row] for row in active], dtype=torch.long, device=frames.device)
        logits = head(frames[rows], Targets(history, torch.full_like(rows, history.shape[1]), lengths[rows]))
        for row, best in zip(active, logits[:, -1].argmax(1).tolist(), strict=True):
            if best != BOUNDARY_ID:
                tokens[row].append(best)
        active = [row for row in active if history.shape[1] < len(tokens[row]) < max_tokens[row]]
    return [Hypothesis(tuple(row)) for row in tokens]
