"""The interface of an encoder. Code outside `zipssl.models` uses only this, and never asks for the family."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from zipssl.devices import upload
from zipssl.errors import UserError
from zipssl.models.chunking import Chunking
from zipssl.models.config import EncoderConfig
from zipssl.models.frontends import FRONTENDS
from zipssl.models.frontends.base import EncoderOutput
from zipssl.models.regularisers import Regularisation
from zipssl.models.steps import EncoderSteps

PathName = Literal["plain", "hand-written", "compiled"]


class Encoder(nn.Module, ABC):
    """A front end, the masks, and a family's layers. No output depends on padding.

    A family implements `encode`. If it has a fast path, it also overrides `path_name` and the methods after it.
    Set `fast_path` to False to run the plain modules, which fire forward hooks. Export always runs them.
    Set `activation_checkpointing` to keep only each layer's input, and run the layer again in the backward pass.

    `chunking` is None unless the encoder is causal. It then limits what a pass without regularisation sees, by
    default to the most that training showed it. A pass with regularisation draws its own.
    """

    presets: ClassVar[Mapping[str, EncoderConfig]]  # by the values of --model
    offset_names: ClassVar[tuple[str, ...]] = ("bias",)  # parameters for which 0 is healthy, for `zipssl diagnose`

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.fast_path = True
        self.activation_checkpointing = False
        self.chunking: Chunking | None = None
        self.frontend = FRONTENDS[config.frontend](config, config.input_dim)
        self.mask_emb = nn.Parameter(torch.rand(config.input_dim))

    @property
    def family(self) -> str:
        return self.config.family

    def forward(
        self,
        inputs: Tensor,
        input_lengths: Tensor,
        *,
        frame_mask: Tensor | None = None,
        channel_mask: Tensor | None = None,
        regularisation: Regularisation | None = None,
        layer: int | None = None,
    ) -> EncoderOutput:
        """Encode a batch, whose padding may hold any finite values.

        inputs: filterbanks (B, frames, 80) or waveforms (B, samples), with `input_lengths` in the same unit.
        frame_mask: bool (B, T) at the front end's rate; these frames are replaced by `mask_emb`.
        channel_mask: bool (B, `config.input_dim`); these channels are zeroed.
        regularisation: None turns off all dropout and gradient regularisers, whatever `training` says.
        layer: stop after this layer, counted from 1, or 0 for the front end. The result has the front end's rate.
        """
        if layer is not None and not 0 <= layer <= self.config.num_layers:
            raise UserError(
                f"This encoder has no layer {layer}.", f"Choose from 0 (the front end) to {self.config.num_layers}."
            )
        input_lengths = upload(input_lengths, inputs.device)
        x, lengths, penalty = self.frontend.embed(inputs, input_lengths, self._is_fast(), frame_mask, regularisation)
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        apply_masks = partial(self._apply_masks, frame_mask, channel_mask)
        return EncoderOutput(*self.encode(x, lengths, apply_masks, regularisation, layer), penalty)

    @abstractmethod
    def encode(
        self,
        x: Tensor,
        lengths: Tensor,
        apply_masks: Callable[[Tensor], Tensor],
        regularisation: Regularisation | None,
        layer: int | None,
    ) -> tuple[Tensor, Tensor]:
        """From the front end's frames and lengths to the output's: input dropout, `apply_masks`, then the layers."""

    def choose_chunking(self, size: int | None = None, left_context: int | None = None) -> Chunking:
        """Check a user's chunking, and fill in what they left out from that of validation."""
        raise UserError(
            "This model is not causal: it needs a whole utterance at once, so it cannot run in chunks.",
            "Fine-tune a Zipformer with --causal 1; --init can be a non-causal one.",
        )

    def in_steps(self, chunking: Chunking) -> EncoderSteps:
        """`chunking` comes from `choose_chunking`."""
        raise NotImplementedError

    def with_chunking(self, chunking: Chunking | None) -> Self:
        """An encoder that shares these weights and has its own chunking."""
        view = copy.copy(self)
        view.chunking = chunking
        return view

    @property
    def valid_chunking(self) -> Chunking | None:
        """The one setting at which a causal encoder is validated."""
        return self.chunking and self.choose_chunking()

    def converted_state(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The weights of `--init` in this encoder's form, where `config.can_start_from` let the two differ."""
        return state

    @property
    def path_name(self) -> PathName:
        """How training runs the layers."""
        return "plain"

    def compile_layers(self, values: Tensor, grads: Tensor, dtype: torch.dtype) -> None:
        """Take the compiled path, in `dtype`. `values` and `grads` are the model's flat buffers."""

    def take_plain_path(self) -> None:
        """Give up every fast path, and free what it holds."""
        self.fast_path = False

    def weights_changed(self) -> None:
        """Called before the first forward pass on new weights, for a path that keeps copies of them."""

    def backward_finished(self) -> None:
        """Called after each backward pass, for a path that must add its gradients to the flat buffer."""

    def constrain_grads(self) -> None:
        """Called once for each update, on the gradient of all ranks, for rules that are not linear in it."""

    def _apply_masks(self, frame_mask: Tensor | None, channel_mask: Tensor | None, x: Tensor) -> Tensor:
        if frame_mask is not None:
            x = torch.where(frame_mask[:, :, None], self.mask_emb.to(x.dtype), x)
        return x if channel_mask is None else x.masked_fill(channel_mask[:, None], 0.0)

    def _is_fast(self) -> bool:
        return self.fast_path and not (torch.compiler.is_exporting() or torch.jit.is_tracing())


class EncoderModel(nn.Module):
    """What the training loop trains: an encoder, and any heads beside it."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
