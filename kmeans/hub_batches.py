"""Several cuts through a Hugging Face model at once, wherever that changes nothing but the rounding."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

Inputs = Mapping[str, Tensor]

# Given a mask, these zero the padding before their one positional convolution, and never attend to it. Others that
# take a mask let padding in: data2vec stacks such convolutions, and wav2vec 2.0's Conformer has one in each layer.
_MASKED_WAVEFORM_MODELS = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")
_MASKED_FEATURE_MODELS = ("wav2vec2-bert",)  # its convolutions are causal


class Batcher:
    """Models that are not known to ignore padding get only inputs of one shape together, as all of Whisper's are."""

    def __init__(self, model: Any) -> None:
        config = model.config
        self._convolutions: list[tuple[int, int]] = []
        self._norm: _OwnFramesNorm | None = None
        self._may_pad = config.model_type in _MASKED_FEATURE_MODELS
        if config.model_type in _MASKED_WAVEFORM_MODELS and not getattr(config, "conv_pos_batch_norm", False):
            self._may_pad = True
            self._convolutions = list(zip(config.conv_kernel, config.conv_stride, strict=True))
            if config.feat_extract_norm == "group":
                first = model.feature_extractor.conv_layers[0]
                first.layer_norm = self._norm = _OwnFramesNorm(first.layer_norm)
        self._main_name = model.main_input_name

    def batches(self, cuts: Sequence[Inputs], max_cuts: int) -> Iterator[tuple[list[int], Inputs, list[int | None]]]:
        """Which cuts go together, their inputs, and the frames of each, or None for all. Run each before the next."""
        lengths = [cut[self._main_name].shape[1] for cut in cuts]
        groups: dict[object, list[int]] = {}
        for index, cut in enumerate(cuts):
            groups.setdefault(self._may_pad or cut[self._main_name].shape, []).append(index)
        for group in groups.values():
            for start in range(0, len(group), max_cuts):
                chosen = group[start : start + max_cuts]
                inputs = {name: _padded([cuts[index][name][0] for index in chosen]) for name in cuts[0]}
                if not self._may_pad:
                    yield chosen, inputs, [None] * len(chosen)
                    continue
                if "attention_mask" not in inputs:
                    inputs["attention_mask"] = _padded([torch.ones(lengths[i], dtype=torch.int32) for i in chosen])
                if self._norm:
                    self._norm.lengths = [_convolved(lengths[index], self._convolutions[:1]) for index in chosen]
                yield chosen, inputs, [_convolved(lengths[index], self._convolutions) for index in chosen]


class _OwnFramesNorm(nn.Module):
    """The group norm of the base-sized models, whose statistics over time would count the padding."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.lengths: list[int] = []

    def forward(self, x: Tensor) -> Tensor:
        for row, length in zip(x, self.lengths, strict=True):
            row[:, :length] = self.norm(row[None, :, :length])[0]
        return x


def _padded(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)


def _convolved(length: int, kernels_and_strides: Sequence[tuple[int, int]]) -> int:
    for kernel, stride in kernels_and_strides:
        length = (length - kernel) // stride + 1
    return length
