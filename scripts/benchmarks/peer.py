"""The authors' encoder and optimiser from PyPI, and a plain version of k2SSL's pretraining model around them."""

import importlib
import os
import subprocess
import sys
import types
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.errors import UserError
from zipssl.messages import say
from zipssl.models.frontends.waveform import WAVEFORM_KERNELS_AND_STRIDES
from zipssl.models.zipformer.config import ZipformerConfig

REQUIREMENT = "zipformer==0.1.3"
# Off the import path, so that it is no dependency of ours.
PEERS = Path(os.environ.get("ZIPSSL_PEERS") or Path(__file__).resolve().parents[2] / ".venv" / "peers")
FOLDER = PEERS / REQUIREMENT.replace("==", "-")
_SIZES = (
    *("downsampling_factor", "num_encoder_layers", "encoder_dim", "encoder_unmasked_dim", "feedforward_dim"),
    *("num_heads", "cnn_module_kernel", "query_head_dim", "value_head_dim", "pos_head_dim", "pos_dim"),
)


def install(peers: Path = PEERS) -> None:
    folder = peers / FOLDER.name
    if (folder / "zipformer" / "modules").is_dir():
        return
    say(f"Installing {REQUIREMENT} into {folder}")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    done = subprocess.run([*pip, "--target", str(folder), REQUIREMENT], capture_output=True, text=True)
    if done.returncode:
        raise UserError(
            f"pip could not install {REQUIREMENT}:\n{done.stderr}",
            f"Without a network, copy {folder} from a machine that has one",
        )


def load(name: str, device_type: str) -> types.ModuleType:
    """Import one of `zipformer.modules`, without the rest of its package, and with autocast bound to the device."""
    if "zipformer" not in sys.modules:
        package, utils = types.ModuleType("zipformer"), types.ModuleType("zipformer.utils")
        package.__path__ = [str(FOLDER / "zipformer")]
        vars(utils).update(fix_random_seed=torch.manual_seed, torch_autocast=partial(torch.autocast, device_type))
        sys.modules.update({"zipformer": package, "zipformer.utils": utils})
        scaling_decorators = {name: getattr(torch.amp, name) for name in ("custom_fwd", "custom_bwd")}
        for decorator_name, decorator in scaling_decorators.items():
            setattr(torch.amp, decorator_name, partial(_on_device, decorator, device_type))
    return importlib.import_module(f"zipformer.modules.{name}")


def _on_device(decorator: Callable[..., object], device: str, /, *args: object, **options: object) -> object:
    return decorator(*args, **options | {"device_type": device})


def build_encoder(config: ZipformerConfig, clock: float, device_type: str) -> nn.Module:
    sizes = {name: getattr(config, name) for name in _SIZES}
    encoder = load("zipformer", device_type).Zipformer(output_downsampling_factor=2, **sizes)
    for name, module in encoder.named_modules():
        if hasattr(module, "batch_count"):
            module.batch_count = clock
        if hasattr(module, "name"):
            module.name = name
    return encoder


def build_optimizer(model: nn.Module, lr: float, device_type: str) -> torch.optim.Optimizer:
    return load("optim", device_type).ScaledAdam(list(model.named_parameters()), lr=lr, clipping_scale=2.0)


class BaselineModel(nn.Module):
    """The peer's encoder can only give 25 frames a second, so its classifier sees half as many frames as ours."""

    def __init__(self, config: ZipformerConfig, num_classes: int, clock: float, device_type: str) -> None:
        super().__init__()
        self.config, dim = config, config.extractor_dim
        self.convs = nn.ModuleList()
        for index, (kernel, stride) in enumerate(WAVEFORM_KERNELS_AND_STRIDES):
            conv = nn.Conv1d(dim if index else 1, dim, kernel, stride, bias=False)
            nn.init.kaiming_normal_(conv.weight)
            self.convs.append(conv)
        self.group_norm, self.layer_norm = nn.GroupNorm(dim, dim), nn.LayerNorm(dim)
        self.projection = nn.Linear(dim, config.encoder_dim[0])
        self.mask_emb = nn.Parameter(torch.rand(config.encoder_dim[0]))
        self.encoder = build_encoder(config, clock, device_type)
        self.final_proj = nn.Linear(config.output_dim, num_classes)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        x = batch["inputs"][:, None]
        for index, conv in enumerate(self.convs):
            x = conv(x)
            x = functional.gelu(x if index else self.group_norm(x.float()).to(x.dtype))
        x.register_hook(lambda grad: grad * self.config.feature_grad_mult)
        penalty = x.float().square().mean()
        x = functional.dropout(self.projection(self.layer_norm(x.mT)), self.config.dropout_input)
        mask = batch["frame_mask"]
        x = torch.where(mask[:, :, None], self.mask_emb.to(x.dtype), x)
        frames, _ = self.encoder(x.transpose(0, 1), torch.full((len(x),), x.shape[1], device=x.device))
        logits = self.final_proj(frames.transpose(0, 1))[mask[:, ::2]].float() / 0.1
        loss = functional.cross_entropy(logits, batch["labels"][: len(logits)], reduction="sum")
        return loss + 10 * len(logits) * penalty
