"""The attention decoder. Axes: B utterances, T frames, U tokens, D width, H heads, V vocabulary."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.asr.config import FULL_WIDTH, HeadSettings, default_width
from zipssl.asr.heads.dropout import dropout
from zipssl.asr.heads.lattice import length_mask
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.errors import UserError
from zipssl.models.blocks import join_heads, split_heads
from zipssl.models.output_layer import aligned_logits
from zipssl.models.regularisers import Regularisation, ScorePenalty, regularise

# This head never emits a blank, so the blank's id marks both ends of the text, and no token is added for that.
BOUNDARY_ID = 0
_SCORE_PENALTY = ScorePenalty(limit=50.0, probability=1.0)


class MultiHeadAttention(nn.Module):
    def __init__(self, dim: int, source_dim: int, inner_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = nn.Linear(dim, inner_dim)
        self.key = nn.Linear(source_dim, inner_dim, bias=False)  # Softmax would cancel a bias.
        self.value = nn.Linear(source_dim, inner_dim)
        self.output = nn.Linear(inner_dim, dim)

    def forward(
        self, x: Tensor, source: Tensor, allowed: Tensor, real: Tensor, now: Regularisation | None, site: str
    ) -> Tensor:
        """`allowed` marks the keys that a query may see, and `real` the queries that are not padding."""
        parts = self.query(x), self.key(source), self.value(source)
        queries, keys, values = (split_heads(part, self.num_heads) for part in parts)
        scores = (queries * queries.shape[3] ** -0.5) @ keys.transpose(2, 3)
        scores = regularise(scores, _SCORE_PENALTY, now, site, allowed & real)
        return self.output(join_heads(scores.masked_fill(~allowed, -torch.inf).softmax(3) @ values))


class DecoderLayer(nn.Module):
    def __init__(
        self, dim: int, encoder_dim: int, inner_dim: int, num_heads: int, feedforward_dim: int, name: str
    ) -> None:
        super().__init__()
        self.name = name
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3))
        self.self_attention = MultiHeadAttention(dim, dim, inner_dim, num_heads)
        self.cross_attention = MultiHeadAttention(dim, encoder_dim, inner_dim, num_heads)
        self.expand = nn.Linear(dim, feedforward_dim)
        self.contract = nn.Linear(feedforward_dim, dim)

    def forward(self, x: Tensor, frames: Tensor, in_time: Tensor, real: Tensor, now: Regularisation | None) -> Tensor:
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        normalised, name = self.norms[0](x), self.name
        x = x + dropout(self.self_attention(normalised, normalised, causal, real, now, name), now, f"{name}/self")
        x = x + dropout(self.cross_attention(self.norms[1](x), frames, in_time, real, now, name), now, f"{name}/cross")
        hidden = dropout(functional.silu(self.expand(self.norms[2](x))), now, f"{name}/hidden")
        return x + dropout(self.contract(hidden), now, f"{name}/output")


class AttentionHead(nn.Module):
    """Its methods take `Targets` whose lengths are on the device."""

    def __init__(self, encoder_dim: int, vocab_size: int, settings: HeadSettings) -> None:
        super().__init__()
        dim = settings.attention_decoder_dim or default_width(encoder_dim)
        num_layers = settings.attention_decoder_num_layers or max(2, 6 * min(dim, FULL_WIDTH) // FULL_WIDTH)
        num_heads = settings.attention_decoder_num_heads or (8 if dim >= FULL_WIDTH else 4)
        feedforward_dim = settings.attention_decoder_feedforward_dim or 4 * dim
        inner_dim = settings.attention_decoder_attention_dim or dim
        if inner_dim % num_heads or dim % 2:
            raise UserError(
                f"An attention decoder of width {inner_dim} cannot have {num_heads} heads.",
                "Give an even --attention-decoder-dim that --attention-decoder-num-heads divides.",
            )
        self.embedding = nn.Embedding(vocab_size, dim)
        # icefall starts at a std of 1. Times sqrt(dim), that dwarfs the position encoding for all of a short run.
        nn.init.normal_(self.embedding.weight, std=dim**-0.5)
        self.layers = nn.ModuleList(
            DecoderLayer(dim, encoder_dim, inner_dim, num_heads, feedforward_dim, f"attention/{index}")
            for index in range(num_layers)
        )
        self.output = nn.Linear(dim, vocab_size)

    def forward(self, frames: Tensor, targets: Targets, now: Regularisation | None = None) -> Tensor:
        """(B, U + 1, V): the logits after the start mark and after each token. One row of frames may serve all."""
        dim, history = self.embedding.embedding_dim, functional.pad(targets.tokens, (1, 0), value=BOUNDARY_ID)
        x = self.embedding(history) * math.sqrt(dim) + _sinusoids(history.shape[1], dim, history.device)
        x = dropout(x, now, "attention/input")
        in_time = length_mask(targets.frame_lengths, frames.shape[1])[:, None, None, :]
        real = length_mask(targets.token_lengths + 1, history.shape[1])[:, None, :, None]
        for layer in self.layers:
            x = layer(x, frames, in_time, real, now)
        return aligned_logits(self.output, x)[:, :, : self.output.out_features]

    def loss(self, frames: Tensor, targets: Targets, now: Regularisation | None, smoothing: float = 0.1) -> Tensor:
        """(B,): label-smoothed cross-entropy, summed over each row's tokens and its end mark."""
        log_probs = self(frames, targets, now).log_softmax(2, dtype=torch.float32)
        wanted = functional.pad(targets.tokens, (0, 1), value=BOUNDARY_ID)
        # Not torch's `cross_entropy`, which its deterministic mode may refuse on a GPU.
        scores = torch.lerp(log_probs.gather(2, wanted[:, :, None])[:, :, 0], log_probs.mean(2), smoothing)
        return -(scores * length_mask(targets.token_lengths + 1, wanted.shape[1])).sum(1)


def _sinusoids(length: int, dim: int, device: torch.device) -> Tensor:
    angles = torch.arange(length, device=device)[:, None] * 1e4 ** (-torch.arange(0, dim, 2, device=device) / dim)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
