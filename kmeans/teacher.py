"""A layer of a trained model as features: what every teacher shares, and teachers from a checkpoint."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kmeans.config import FeatureConfig
from kmeans.features import BatchFunction, FeatureExtractor, Frames, Waveform
from kmeans.settings import KmeansSettings
from zipssl import hub
from zipssl.audio.fbank_torch import with_context
from zipssl.audio.rates import FBANK_WINDOW_SAMPLES, SAMPLE_RATE
from zipssl.data.waveforms import encoder_inputs
from zipssl.devices import gpu_batch_s, true_fp32, upload
from zipssl.errors import UserError
from zipssl.models.pretrained import read_encoder
from zipssl.models.teachers import weights_checksum
from zipssl.train.hardware import cpu_has_bf16

_CPU_BATCH_S = 30
_BLOCK_SCORES = 1 << 26  # frames x centres that a GPU compares at once
_MIN_PARAMETERS_FOR_CPU_BF16 = 10**7  # for a smaller model, generating bf16 kernels takes as long as they save


class Teacher:
    """Identifies a model by its weights, and moves it to the device and precision that the flags choose."""

    def __init__(self, model: nn.Module, kind: str, name: str, layer: int, settings: KmeansSettings) -> None:
        self.config = FeatureConfig(kind, weights_checksum(model), layer, name)

        num_gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
        if settings.device == "cuda" and not num_gpus:
            raise UserError("--device cuda needs a GPU, and this host has none", "Give --device cpu")
        if num_gpus:
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % num_gpus)
            bf16_is_faster = torch.cuda.get_device_capability(self.device)[0] >= 8
        else:
            self.device = torch.device("cpu")
            is_large = sum(parameter.numel() for parameter in model.parameters()) >= _MIN_PARAMETERS_FOR_CPU_BF16
            bf16_is_faster = is_large and cpu_has_bf16()
        self.bf16 = bf16_is_faster if settings.precision == "auto" else settings.precision == "bf16"
        model.to(self.device)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def batch_samples(self) -> int:
        return int((gpu_batch_s(self.device) if self.on_gpu else _CPU_BATCH_S) * SAMPLE_RATE)

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), true_fp32(self.device), torch.autocast(self.device.type, torch.bfloat16, self.bf16):
            yield

    def extractor(
        self, encode: Callable[[Sequence[Waveform]], list[Tensor]], rate_hz: int, width: int, remove_mean: bool
    ) -> FeatureExtractor:
        """`encode` returns each waveform's frames, on the device."""

        def compute(batch: Sequence[Waveform]) -> list[Frames]:
            rows = encode(batch)
            features = _download(torch.cat(rows).float(), rows)
            return [frames - frames.mean(axis=0) for frames in features] if remove_mean else features

        def label_on_gpu(host_centres: Frames) -> BatchFunction:
            centres = torch.tensor(host_centres, dtype=torch.float32, device=self.device)

            def label(batch: Sequence[Waveform]) -> list[Frames]:
                rows = encode(batch)
                points = torch.cat([row - row.mean(dim=0, dtype=torch.float32) if remove_mean else row for row in rows])
                return _download(_nearest_centres(points.float(), centres), rows)

            return label

        on_gpu = label_on_gpu if self.on_gpu else None
        return FeatureExtractor(self.config, rate_hz, width, compute, self.batch_samples, label_on_gpu=on_gpu)


def checkpoint_extractor(path: Path, layer: int | None, settings: KmeansSettings) -> FeatureExtractor:
    saved = read_encoder(path)
    encoder, config, spec = saved.build(), saved.config, saved.config.input_spec
    layer = config.num_layers if layer is None else layer
    check_layer(layer, 0, config.num_layers, saved.path)
    name = hub.address(path) if hub.is_hub(path) else str(saved.path.resolve())
    teacher = Teacher(encoder, encoder.family, name, layer, settings)
    # A label rate is a whole number, so frames at a rate such as 12.5 Hz are repeated, here to 25 Hz.
    rate_hz = SAMPLE_RATE // math.gcd(spec.hop_samples, SAMPLE_RATE)
    repeats = rate_hz * spec.hop_samples // SAMPLE_RATE
    bare = replace(spec, extra_fbank_frames=0)  # how frames are counted once `with_context` has supplied those
    shortest = spec.hop_samples if spec.extra_fbank_frames else spec.window_samples

    def encode(batch: Sequence[Waveform]) -> list[Tensor]:
        # A cut too short for one frame is padded, so that it gets a label.
        batch = [x if bare.frames_of_samples(len(x)) else np.pad(x, (0, shortest - len(x))) for x in batch]
        inputs, input_lengths = encoder_inputs(batch, spec, teacher.device)
        inputs = with_context(inputs, upload(input_lengths, teacher.device), spec)
        with teacher.inference():
            frames, lengths, _ = encoder(inputs, input_lengths + spec.extra_fbank_frames, layer=layer)
        rows = [row[:length] for row, length in zip(frames, lengths.tolist(), strict=True)]
        if repeats == 1:
            return rows
        indices = [torch.arange(len(x) * rate_hz // SAMPLE_RATE + 1) // repeats for x in batch]
        return [row[index.clamp(max=len(row) - 1)] for row, index in zip(rows, indices, strict=True)]

    # A cut's mean mostly describes the speaker and the channel.
    extractor = teacher.extractor(encode, rate_hz, config.layer_dim(layer), remove_mean=True)
    return replace(extractor, overlap_samples=max(FBANK_WINDOW_SAMPLES, spec.window_samples - SAMPLE_RATE // rate_hz))


def check_layer(layer: int, first: int, last: int, teacher: object) -> None:
    if not first <= layer <= last:
        raise UserError(f"{teacher} has no layer {layer}", f"Give a --layer from {first} to {last}")


def _nearest_centres(points: Tensor, centres: Tensor) -> Tensor:
    """As floats, with NaN for a point that is not finite."""
    half_norms = centres.square().sum(dim=1) / 2
    with true_fp32(points.device):
        blocks = points.split(max(1, _BLOCK_SCORES // len(centres)))
        nearest = torch.cat([torch.addmm(half_norms, block, centres.T, beta=-1).argmax(dim=1) for block in blocks])
    return nearest.float().masked_fill(~points.isfinite().all(dim=1), torch.nan)


def _download(joined: Tensor, rows: Sequence[Tensor]) -> list[Frames]:
    """Copy to the host in one transfer, and split to the lengths of `rows`."""
    return np.split(joined.cpu().numpy(), np.cumsum([len(row) for row in rows[:-1]], dtype=np.intp))
