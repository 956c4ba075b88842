"""A layer of one of our checkpoints as features."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from kmeans.cepstra import Frames
from kmeans.extractor import Compute, Extractor, Waveform
from kmeans.recipe import Source
from kmeans.settings import KmeansSettings
from zipssl.audio.rates import FRAME_RATE_HZ, SAMPLE_RATE
from zipssl.checkpoint import find_checkpoint
from zipssl.data.waveforms import encoder_inputs
from zipssl.devices import gpu_batch_s, true_fp32
from zipssl.errors import UserError
from zipssl.models.pretrained import read_encoder
from zipssl.train.hardware import cpu_has_bf16

Encode = Callable[[Sequence[Waveform]], list[Tensor]]  # each waveform's frames, on the device

_CPU_BATCH_S = 30
_BLOCK_SCORES = 1 << 26  # frames x centres that a device compares at once
_MIN_PARAMETERS_FOR_CPU_BF16 = 10**7  # a smaller model loses in making kernels what it gains in running them


@dataclass(frozen=True)
class Placement:
    device: torch.device
    bf16: bool

    @classmethod
    def choose(cls, settings: KmeansSettings, model: nn.Module) -> "Placement":
        num_gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
        if settings.device == "cuda" and not num_gpus:
            raise UserError("--device cuda needs a GPU, and this host has none", "Give --device cpu")
        if num_gpus:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % num_gpus)
            bf16_pays = torch.cuda.get_device_capability(device)[0] >= 8
        else:
            device = torch.device("cpu")
            is_large = sum(parameter.numel() for parameter in model.parameters()) >= _MIN_PARAMETERS_FOR_CPU_BF16
            bf16_pays = is_large and cpu_has_bf16()
        return cls(device, bf16_pays if settings.precision == "auto" else settings.precision == "bf16")

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def batch_samples(self) -> int:
        return int((gpu_batch_s(self.device) if self.device.type == "cuda" else _CPU_BATCH_S) * SAMPLE_RATE)

    @contextmanager
    def inference(self) -> Iterator[None]:
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)
        with torch.no_grad(), true_fp32(self.device), autocast:
            yield


def teacher_extractor(
    source: Source, width: int, encode: Encode, placement: Placement, batch_samples: int, remove_mean: bool
) -> Extractor:
    def compute(batch: Sequence[Waveform]) -> list[Frames]:
        rows = encode(batch)
        found = _download(torch.cat(rows).float(), rows)
        return [each - each.mean(axis=0) for each in found] if remove_mean else found

    def search_on_device(host_centres: Frames) -> Compute:
        centres = torch.tensor(host_centres, dtype=torch.float32, device=placement.device)

        def search(batch: Sequence[Waveform]) -> list[Frames]:
            rows = encode(batch)
            points = torch.cat([row - row.mean(dim=0, dtype=torch.float32) if remove_mean else row for row in rows])
            return _download(_nearest_centres(points.float(), centres), rows)

        return search

    on_gpu = placement.on_gpu
    return Extractor(source, FRAME_RATE_HZ, width, compute, batch_samples, on_gpu, search_on_device if on_gpu else None)


def _nearest_centres(points: Tensor, centres: Tensor) -> Tensor:
    half_norms = centres.square().sum(dim=1) / 2
    with true_fp32(points.device):
        blocks = points.split(max(1, _BLOCK_SCORES // len(centres)))
        nearest = torch.cat([torch.addmm(half_norms, block, centres.T, beta=-1).argmax(dim=1) for block in blocks])
    return nearest.float().masked_fill(~points.isfinite().all(dim=1), torch.nan)


def _download(joined: Tensor, rows: Sequence[Tensor]) -> list[Frames]:
    """One transfer, cut up again as the rows were."""
    return np.split(joined.cpu().numpy(), np.cumsum([len(row) for row in rows[:-1]], dtype=np.intp))


def check_layer(layer: int, first: int, last: int, teacher: object) -> None:
    if not first <= layer <= last:
        raise UserError(f"{teacher} has no layer {layer}", f"Give a --layer from {first} to {last}")


def hash_weights(state: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(state[name].float().contiguous().numpy().data)
    return digest.hexdigest()[:16]


def zipformer_extractor(path: Path, layer: int | None, settings: KmeansSettings) -> Extractor:
    path = find_checkpoint(path)
    encoder = read_encoder(path).build()
    config = encoder.config
    layer = config.num_layers if layer is None else layer
    check_layer(layer, 0, config.num_layers, path)
    source = Source("zipformer", hash_weights(encoder.state_dict()), layer, str(path.resolve()))
    placement = Placement.choose(settings, encoder)
    encoder.to(placement.device)

    def encode(batch: Sequence[Waveform]) -> list[Tensor]:
        inputs, input_lengths = encoder_inputs(batch, config.input_spec, placement.device)
        with placement.inference():
            frames, lengths, _ = encoder(inputs, input_lengths, layer=layer)
        return [row[:length] for row, length in zip(frames, lengths.tolist(), strict=True)]

    # The mean is mostly the speaker and the channel.
    return teacher_extractor(
        source, config.layer_dim(layer), encode, placement, placement.batch_samples, remove_mean=True
    )
