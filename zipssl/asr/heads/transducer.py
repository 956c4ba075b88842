"""The transducer head: a stateless predictor, a joiner, and the simple joiner that guides the pruning."""

import functools
import importlib

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.asr.config import PREDICTOR_GROUP_SIZE, HeadSettings, default_width
from zipssl.asr.heads.lattice import Recursion, k2_recursion, length_mask, torch_recursion
from zipssl.asr.heads.pruned_loss import Projection, PrunedLoss, Targets, prune_starts
from zipssl.errors import UserError
from zipssl.models.blocks import scaled_linear
from zipssl.models.output_layer import aligned_weights
from zipssl.models.regularisers import Balancer, Regularisation, regularise

NO_TOKEN = -1  # Fills the context before the start, and has a zero embedding.
_BALANCER = Balancer(0.0, 1.0, 0.5, 1.0, probability=0.05)
_PROJECTION_SCALE = 0.25


@functools.cache
def choose_recursion(backend: str) -> Recursion:
    if backend == "torch":
        return torch_recursion
    try:
        importlib.import_module("k2")
    except (ImportError, OSError) as error:  # A k2 built for another torch fails in either way.
        if backend == "k2":
            raise UserError(
                f"--transducer-backend k2 was given, but k2 does not import ({str(error).strip()}).",
                "Install a k2 built for this torch, or leave the flag out: the torch back end gives the same loss.",
            ) from error
        return torch_recursion
    return k2_recursion


class Predictor(nn.Module):
    def __init__(self, vocab_size: int, dim: int, context_size: int) -> None:
        super().__init__()
        self.context_size = context_size
        self.embedding = nn.Embedding(vocab_size, dim)
        if context_size > 1:
            self.conv = nn.Conv1d(dim, dim, context_size, groups=dim // PREDICTOR_GROUP_SIZE, bias=False)

    def forward(self, tokens: Tensor, now: Regularisation | None = None, lengths: Tensor | None = None) -> Tensor:
        """(B, N) -> (B, N - context_size + 1, dim), one output for each whole context. `lengths` count the inputs."""
        valid = None if lengths is None else length_mask(lengths, tokens.shape[1])[:, :, None]
        x = self.embedding(tokens.clamp(min=0)) * (tokens != NO_TOKEN)[:, :, None]
        x = regularise(x, _BALANCER, now, "predictor/embedding", valid)
        if self.context_size == 1:
            return x
        x = self.conv(x.transpose(1, 2)).transpose(1, 2).relu()
        valid = None if valid is None else valid[:, self.context_size - 1 :]
        return regularise(x, _BALANCER, now, "predictor/output", valid)


class TransducerHead(nn.Module):
    def __init__(self, encoder_dim: int, vocab_size: int, settings: HeadSettings) -> None:
        super().__init__()
        self.settings, self.vocab_size, self.context_size = settings, vocab_size, settings.context_size
        width = default_width(encoder_dim)
        decoder_dim, joiner_dim = settings.decoder_dim or width, settings.joiner_dim or width
        self.decoder = Predictor(vocab_size, decoder_dim, settings.context_size)
        self.encoder_proj = scaled_linear(encoder_dim, joiner_dim, _PROJECTION_SCALE)
        self.decoder_proj = scaled_linear(decoder_dim, joiner_dim, _PROJECTION_SCALE)
        self.output = nn.Linear(joiner_dim, vocab_size)
        self.simple_am_proj = scaled_linear(encoder_dim, vocab_size, _PROJECTION_SCALE)
        self.simple_lm_proj = scaled_linear(decoder_dim, vocab_size, _PROJECTION_SCALE)

    def predict(self, contexts: Tensor) -> Tensor:
        """The last tokens (N, context_size) -> (N, J)"""
        return self.decoder_proj(self.decoder(contexts)[:, 0])

    def join(self, summed: Tensor) -> Tensor:
        """Logits from the sum of a projected frame and a prediction."""
        return self.output(summed.tanh())

    def losses(self, frames: Tensor, targets: Targets, now: Regularisation | None) -> tuple[Tensor, Tensor]:
        """The simple and the pruned loss, each (B,)."""
        settings = self.settings
        recursion = choose_recursion(settings.transducer_backend)
        loss = PrunedLoss(self.vocab_size, settings.prune_range, settings.lm_scale, settings.am_scale, recursion)
        history = functional.pad(functional.pad(targets.tokens, (1, 0)), (self.context_size - 1, 0), value=NO_TOKEN)
        predicted = self.decoder(history, now, targets.on_device.token_lengths + self.context_size)
        simple = loss.simple(frames, predicted, targets, _cast(self.simple_am_proj), _cast(self.simple_lm_proj))
        simple_loss, widths = -simple.log_sum, loss.widths(targets)
        with torch.no_grad():
            starts = prune_starts(simple, targets, widths)
        del simple  # Its posteriors are the size of the whole lattice.
        projected = self.encoder_proj(frames), self.decoder_proj(predicted)
        return simple_loss, -loss.pruned(*projected, targets, starts, widths, _cast(self.output))


def _cast(linear: nn.Linear) -> Projection:
    """Its weights in autocast's precision, cast once for all chunks."""
    device = linear.weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else linear.weight.dtype
    return Projection(*(tensor.to(dtype) for tensor in aligned_weights(linear)))
