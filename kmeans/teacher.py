"""A layer of one of our checkpoints as features."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from kmeans.cepstra import Frames
from kmeans.extractor import Extractor, Waveform
from kmeans.recipe import Source
from kmeans.settings import KmeansSettings
from zipcore.checkpoint import find_checkpoint
from zipcore.errors import UserError
from zipcore.pretrained import load_speech_encoder
from zipcore.rates import FRAME_RATE_HZ, SAMPLE_RATE
from zipcore.training.hardware import cpu_has_bf16
from zipcore.waveforms import encoder_inputs

_BATCH_DURATION_S = {"cpu": 30, "cuda": 300}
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

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            yield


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
    encoder = load_speech_encoder(path)
    config = encoder.config
    layer = config.num_layers if layer is None else layer
    check_layer(layer, 0, config.num_layers, path)
    source = Source("zipformer", hash_weights(encoder.state_dict()), layer, str(path.resolve()))
    placement = Placement.choose(settings, encoder)
    encoder.to(placement.device)

    def compute(batch: Sequence[Waveform]) -> list[Frames]:
        inputs, input_lengths = encoder_inputs(batch, config)
        with placement.inference():
            frames, lengths, _ = encoder(inputs.to(placement.device), input_lengths, layer=layer)
        valid = (each[:length] for each, length in zip(frames.float().cpu().numpy(), lengths.tolist(), strict=True))
        return [each - each.mean(axis=0) for each in valid]  # The mean is mostly the speaker and the channel.

    widths = [
        dim for dim, count in zip(config.encoder_dim, config.num_encoder_layers, strict=True) for _ in range(count)
    ]
    batch_samples = _BATCH_DURATION_S[placement.device.type] * SAMPLE_RATE
    on_gpu = placement.device.type == "cuda"
    return Extractor(source, FRAME_RATE_HZ, widths[max(layer - 1, 0)], compute, batch_samples, on_gpu)
