"""The CTC head."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.asr.heads.dropout import dropout
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.devices import upload
from zipssl.models.output_layer import aligned_logits
from zipssl.models.regularisers import Regularisation


class CtcHead(nn.Module):
    def __init__(self, encoder_dim: int, vocab_size: int) -> None:
        super().__init__()
        self.output = nn.Linear(encoder_dim, vocab_size)

    def forward(self, frames: Tensor) -> Tensor:
        """(..., D) -> fp32 log-probabilities (..., V)"""
        return self.output(frames).log_softmax(-1, dtype=torch.float32)

    def loss(self, frames: Tensor, targets: Targets, now: Regularisation | None) -> Tensor:
        """(B,). An impossible pair gives infinity: zeroing it would hide the loss of that data."""
        logits = aligned_logits(self.output, dropout(frames, now, "ctc"))
        log_probs = logits.log_softmax(-1, dtype=torch.float32).transpose(0, 1)
        tokens = functional.pad(targets.tokens, (0, 1))  # A batch of empty transcripts still needs a column.
        if torch.are_deterministic_algorithms_enabled():  # torch's CTC loss is deterministic only on a CPU
            log_probs, tokens = log_probs.cpu(), tokens.cpu()
        losses = functional.ctc_loss(log_probs, tokens, targets.frame_lengths, targets.token_lengths, reduction="none")
        return upload(losses, frames.device)
