"""A stack: layers that work on a projection of the folded residual stream, and add their result back to it."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from zipssl.models.zapformer.config import ZapformerConfig
from zipssl.models.zapformer.init import init_layer
from zipssl.models.zapformer.layer import FrameInfo, Layer

_PROJECTION_STD = 0.3
LayerRunner = Callable[[Layer, Tensor, Tensor, Tensor, FrameInfo], tuple[Tensor, Tensor]]


def run_layer(layer: Layer, x: Tensor, total: Tensor, share: Tensor, frame_info: FrameInfo) -> tuple[Tensor, Tensor]:
    """The layer's output, and `total` with that share of it added."""
    x = layer(x, frame_info)
    return x, total + share * x


class Stack(nn.Module):
    def __init__(self, config: ZapformerConfig, index: int) -> None:
        super().__init__()
        self.factor, num_layers = config.downsampling_factor[index], config.num_encoder_layers[index]
        self.proj = nn.Linear(self.factor * config.residual_dim, config.encoder_dim[index], bias=False)
        self.proj_scale = 1 / (_PROJECTION_STD * math.sqrt(self.proj.in_features))  # makes its rows unit vectors
        self.residual_scales = nn.Parameter(torch.tensor([-1.0] + [1 / num_layers] * num_layers))
        self.input_scale = nn.Parameter(torch.ones(1))
        first = Layer(config, index)
        if not self.input_scale.is_meta:  # There, this arithmetic would import torch._dynamo, which takes seconds.
            nn.init.normal_(self.proj.weight, std=_PROJECTION_STD)
            init_layer(first, is_quick=config.first_weights == "quick")
        # As in icefall, a stack's layers start out equal.
        self.layers = nn.ModuleList([first, *(copy.deepcopy(first) for _ in range(num_layers - 1))])

    def forward(self, stream: Tensor, frame_info: FrameInfo, run: LayerRunner, num_layers: int) -> Tensor:
        """`stream` is (B, T, C), at the front end's rate. Layers after the first `num_layers` pass their input on."""
        projected = self.proj(stream.unflatten(1, (-1, self.factor)).flatten(2))
        first_share, *shares = (self.residual_scales * self.proj_scale).unbind()
        x, total = projected * (self.input_scale[0] * self.proj_scale), projected * (first_share * self.proj_scale)
        for index, (layer, share) in enumerate(zip(self.layers, shares, strict=True)):
            assert isinstance(layer, Layer)
            x, total = run(layer, x, total, share, frame_info) if index < num_layers else (x, total + share * x)
        return stream + functional.linear(total, self.proj.weight.T).unflatten(2, (self.factor, -1)).flatten(1, 2)
