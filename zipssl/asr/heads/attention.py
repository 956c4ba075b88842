"""The attention decoder. Axes: B utterances, T frames, U tokens, D width, H heads, V vocabulary."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.asr.heads.dropout import dropout
from zipssl.asr.heads.lattice import length_mask
from zipssl.models.blocks import join_heads, split_heads
from zipssl.models.output_layer import aligned_logits
from zipssl.models.regularisers import Regularisation, ScorePenalty, regularise

# This head never emits a blank, so the blank's id marks both ends of the text. Any user's token table then serves.
BOUNDARY_ID = 0
LABEL_SMOOTHING = 0.1
_SCORE_PENALTY = ScorePenalty(limit=50.0, probability=1.0)


class Attention(nn.Module):
    def __init__(self, dim: int, source_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(source_dim, dim, bias=False)  # Softmax would cancel a bias.
        self.value = nn.Linear(source_dim, dim)
        self.output = nn.Linear(dim, dim)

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
    def __init__(self, dim: int, encoder_dim: int, num_heads: int, feedforward_dim: int, name: str) -> None:
        super().__init__()
        self.name = name
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3))
        self.self_attention = Attention(dim, dim, num_heads)
        self.cross_attention = Attention(dim, encoder_dim, num_heads)
        self.expand = nn.Linear(dim, feedforward_dim)
        self.contract = nn.Linear(feedforward_dim, dim)

    def forward(self, x: Tensor, frames: Tensor, heard: Tensor, real: Tensor, now: Regularisation | None) -> Tensor:
        earlier = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        normalised, name = self.norms[0](x), self.name
        x = x + dropout(self.self_attention(normalised, normalised, earlier, real, now, name), now, f"{name}/self")
        x = x + dropout(self.cross_attention(self.norms[1](x), frames, heard, real, now, name), now, f"{name}/cross")
        hidden = dropout(functional.silu(self.expand(self.norms[2](x))), now, f"{name}/hidden")
        return x + dropout(self.contract(hidden), now, f"{name}/output")


class AttentionHead(nn.Module):
    def __init__(
        self, encoder_dim: int, vocab_size: int, dim: int, num_layers: int, num_heads: int, feedforward_dim: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, dim)
        # At icefall's unit size, the scaling by sqrt(dim) drowns the positions, and a short run never recovers them.
        nn.init.normal_(self.embedding.weight, std=dim**-0.5)
        self.layers = nn.ModuleList(
            DecoderLayer(dim, encoder_dim, num_heads, feedforward_dim, f"attention/{index}")
            for index in range(num_layers)
        )
        self.output = nn.Linear(dim, vocab_size)

    def forward(
        self,
        frames: Tensor,
        frame_lengths: Tensor,
        tokens: Tensor,
        token_lengths: Tensor,
        now: Regularisation | None = None,
    ) -> Tensor:
        """(B, U + 1, V): the logits after the start mark and after each token. One row of frames may serve all."""
        dim, history = self.embedding.embedding_dim, functional.pad(tokens, (1, 0), value=BOUNDARY_ID)
        x = self.embedding(history) * math.sqrt(dim) + _sinusoids(history.shape[1], dim, tokens.device)
        x = dropout(x, now, "attention/input")
        heard = length_mask(frame_lengths, frames.shape[1])[:, None, None, :]
        real = length_mask(token_lengths + 1, history.shape[1])[:, None, :, None]
        for layer in self.layers:
            x = layer(x, frames, heard, real, now)
        return aligned_logits(self.output, x)[:, :, : self.output.out_features]

    def cross_entropy(
        self,
        frames: Tensor,
        frame_lengths: Tensor,
        tokens: Tensor,
        token_lengths: Tensor,
        now: Regularisation | None = None,
        smoothing: float = 0.0,
    ) -> Tensor:
        """(B,): summed over each row's tokens and its end mark. Tokens are padded with 0, which is that mark."""
        log_probs = self(frames, frame_lengths, tokens, token_lengths, now).log_softmax(2, dtype=torch.float32)
        wanted = functional.pad(tokens, (0, 1), value=BOUNDARY_ID)
        # Not torch's `cross_entropy`, which its deterministic mode may refuse on a GPU.
        scores = torch.lerp(log_probs.gather(2, wanted[:, :, None])[:, :, 0], log_probs.mean(2), smoothing)
        return -(scores * length_mask(token_lengths + 1, wanted.shape[1])).sum(1)


def _sinusoids(length: int, dim: int, device: torch.device) -> Tensor:
    angles = torch.arange(length, device=device)[:, None] * 1e4 ** (-torch.arange(0, dim, 2, device=device) / dim)
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
