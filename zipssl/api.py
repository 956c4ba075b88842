"""zipssl in Python: features from any encoder, text from a fine-tuned model, and training with your own loss."""

import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch
from torch import Tensor, nn

from zipssl.asr.config import IcefallSettings
from zipssl.asr.loading import load_model
from zipssl.asr.recognizer import Recognizer
from zipssl.asr.search.settings import SearchSettings
from zipssl.audio.fbank_torch import batch_fbank
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.config import from_dict
from zipssl.custom.entry import train
from zipssl.custom.task import CutInfo, EncodedBatch, Task
from zipssl.devices import upload
from zipssl.errors import AudioError, UserError
from zipssl.models.encoder import Encoder
from zipssl.models.pretrained import read_encoder
from zipssl.models.shapes import valid_frames

__all__ = ["CutInfo", "EncodedBatch", "Task", "UserError", "load_encoder", "load_recognizer", "train"]


class WaveformEncoder(nn.Module):
    """From 16 kHz waveforms to features. It can be moved, frozen and trained like any module."""

    sample_rate = SAMPLE_RATE

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.num_layers = encoder.config.num_layers
        self.output_dim = encoder.config.output_dim

    def forward(
        self, waveforms: Tensor, lengths: Tensor | None = None, layer: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Features (B, T, D), zero in padding, and their lengths (B,). Gradients reach the waveforms.

        waveforms: floats in [-1, 1], (B, samples) or (samples,). lengths: (B,) in samples; by default the whole row.
        layer: from 1 to `num_layers`, or 0 for the front end; these have its rate. By default, the encoder's output.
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
                f"The lengths {lengths.tolist()} do not fit waveforms of shape {(batch, num_samples)}.",
                "Give each row's length as a whole number of samples.",
            )
        device = self.encoder.mask_emb.device
        inputs, lengths = upload(waveforms, device), lengths.long()
        if self.encoder.config.input_spec.takes_fbank:
            inputs, lengths = batch_fbank(inputs[:, : int(lengths.max())], lengths)
        features, lengths, _ = self.encoder(inputs.to(self.encoder.mask_emb), lengths, layer=layer)
        lengths = upload(lengths, device)
        return features * valid_frames(lengths, features.shape[1]), lengths


def load_encoder(path: str | os.PathLike[str]) -> WaveformEncoder:
    """The encoder of a pretrained, fine-tuned, k2SSL or icefall checkpoint, on the CPU and in eval mode."""
    return WaveformEncoder(read_encoder(Path(path).expanduser()).build()).eval()


def load_recognizer(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    avg: int = 1,
    lang_dir: str | os.PathLike[str] | None = None,
    num_heads: Sequence[int] | None = None,
    attention_decoder_num_heads: int | None = None,
    **search: object,
) -> Recognizer:
    """A fine-tuned model, on a GPU if there is one. `search` takes the decoding flags, as in `beam_size=8`.

    `lang_dir` and the numbers of heads are for a checkpoint of icefall, and are usually found without being given.
    """
    if unknown := search.keys() - (known := {field.name for field in fields(SearchSettings)}):
        raise UserError(f"There is no decoding setting {min(unknown)!r}.", f"Choose from {', '.join(sorted(known))}.")
    settings = from_dict(SearchSettings, search)
    tokens = Path(lang_dir).expanduser() if lang_dir else None
    foreign = IcefallSettings(
        lang_dir=tokens,
        num_heads=tuple(num_heads or ()) or None,
        attention_decoder_num_heads=attention_decoder_num_heads,
    )
    return Recognizer(load_model(Path(path).expanduser(), avg, foreign), settings, device)
