"""The attention decoder as a judge of another head's hypotheses, and as a generator."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune.heads.attention import BOUNDARY_ID, AttentionHead
from finetune.search.hypothesis import Hypothesis


def rescore(head: AttentionHead, frames: Tensor, hypotheses: list[Hypothesis], scale: float) -> Hypothesis:
    """The best of one utterance's hypotheses by their own score plus `scale` times the decoder's. `frames`: (T, D)."""
    rows = [torch.tensor(hypothesis.tokens, dtype=torch.long, device=frames.device) for hypothesis in hypotheses]
    token_lengths = torch.tensor([len(row) for row in rows], device=frames.device)
    tokens = pad_sequence(rows, batch_first=True)
    losses = head.cross_entropy(frames[None], _length(frames), tokens, token_lengths).tolist()
    rescored = [each._replace(score=each.score - scale * loss) for each, loss in zip(hypotheses, losses, strict=True)]
    return max(rescored, key=lambda hypothesis: hypothesis.score)


def greedy_search(head: AttentionHead, frames: Tensor, max_tokens: int) -> Hypothesis:
    """Generate until the end mark. A decoder can loop for ever, so it also stops at `max_tokens`."""
    tokens: list[int] = []
    for _ in range(max_tokens):
        history = torch.tensor([tokens], dtype=torch.long, device=frames.device)
        best = int(head(frames[None], _length(frames), history, _length(history[0]))[0, -1].argmax())
        if best == BOUNDARY_ID:
            break
        tokens.append(best)
    return Hypothesis(tuple(tokens))


def _length(row: Tensor) -> Tensor:
    return torch.tensor([len(row)], device=row.device)
