"""zipssl in Python: features from any encoder, and text from a fine-tuned model."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from finetune.heads.lattice import length_mask
from finetune.recognizer import Recognizer
from finetune.saved import load_model
from finetune.search.settings import SearchSettings
from zipcore.devices import upload
from zipcore.errors import AudioError, UserError
from zipcore.filterbank import batch_fbank
from zipcore.pretrained import load_speech_encoder
from zipcore.rates import SAMPLE_RATE
from zipcore.zipformer.model import SpeechEncoder

__all__ = ["load_encoder", "load_recognizer"]


class WaveformEncoder(nn.Module):
    """From 16 kHz waveforms to features. It can be moved, frozen and trained like any module."""

    sample_rate = SAMPLE_RATE

    def __init__(self, encoder: SpeechEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.num_layers = encoder.config.num_layers
        self.output_dim = encoder.config.output_dim

    def forward(
        self, waveforms: Tensor, lengths: Tensor | None = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Features (B, T, D), zero in padding, and their lengths (B,). Gradients reach the waveforms.

        waveforms: floats in [-1, 1], (B, samples) or (samples,). lengths: (B,) in samples; by default the whole row.
        layer: from 1 to `num_layers`, or 0 for the front end; these are at 50 Hz. By default, the encoder's output.
        """
        waveforms = torch.atleast_2d(torch.as_tensor(waveforms))
        if waveforms.ndim != 2 or len(waveforms) == 0 or not waveforms.is_floating_point():
            raise AudioError(
                f"A tensor of {waveforms.dtype} with shape {tuple(waveforms.shape)} is not a batch of waveforms.",
                "Give floats in [-1, 1] at 16 kHz, shaped (batch, samples).",
            )
        batch, num_samples = waveforms.shape
        lengths = torch.full((batch,), num_samples) if lengths is None else torch.atleast_1d(torch.as_tensor(lengths))
        lengths = lengths.cpu()
        if lengths.shape != (batch,) or lengths.is_floating_point() or lengths.min() < 0 or lengths.max() > num_samples:
            raise AudioError(
                f"The lengths {lengths.tolist()} do not fit {batch} waveform(s) of {num_samples} samples.",
                "Give each row's length as a whole number of samples.",
            )
        device = self.encoder.mask_emb.device
        inputs, lengths = upload(waveforms, device), lengths.long()
        if self.encoder.config.frontend == "fbank":
            inputs, lengths = batch_fbank(inputs[:, : int(lengths.max())], lengths)
        features, lengths, _ = self.encoder(inputs.to(self.encoder.mask_emb), lengths, layer=layer)
        lengths = upload(lengths, device)
        return features * length_mask(lengths, features.shape[1])[:, :, None], lengths


def load_encoder(path: str | os.PathLike[str]) -> WaveformEncoder:
    """The encoder of a pretrained, fine-tuned or k2SSL checkpoint, on the CPU and in eval mode."""
    return WaveformEncoder(load_speech_encoder(Path(path).expanduser())).eval()


def load_recognizer(
    path: str | os.PathLike[str], *, device: str | torch.device | None = None, avg: int = 1, **search: Any
) -> Recognizer:
    """A fine-tuned model, on a GPU if there is one. `search` takes the decoding flags, as in `beam_size=8`."""
    if unknown := search.keys() - (known := {field.name for field in fields(SearchSettings)}):
        raise UserError(f"There is no decoding setting {min(unknown)!r}.", f"Choose from {', '.join(sorted(known))}.")
    settings = SearchSettings(**search)
    return Recognizer(load_model(Path(path).expanduser(), avg), settings, device)
