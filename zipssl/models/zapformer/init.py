"""The first weights of a layer.

icefall's let a frame see almost nothing of its neighbours, which a short run spends much of its time undoing.
"""

import math

import torch

from zipssl.models.depthwise import draw_narrow_
from zipssl.models.zapformer.layer import Layer

_GAINS = {  # over torch's own: the published one, and the quick one
    **{f"feed_forward{index}.in_proj": (1.0, 2.0) for index in (1, 2)},
    **{f"feed_forward{index}.out_proj": (0.5, 2.0) for index in (1, 2)},
    "self_attn.qkp_in_proj": (0.125, 1.0),
    "self_attn.vg_in_proj": (0.1, 1.0),
    "self_attn.out_proj": (0.1, 1.0),
    "conv_module.out_proj": (0.05, 2.0),
}
_BIAS_RANGE, _MEAN_STD, _POSITION_STD, _SIDE_TAP_GAIN, _SMOOTHINGS = 0.01, 0.1, 0.04, 0.1, 10


@torch.no_grad()
def init_layer(layer: Layer, is_quick: bool) -> None:
    for name, (gain, quick_gain) in _GAINS.items():
        layer.get_parameter(f"{name}.weight").mul_(quick_gain if is_quick else gain)
        layer.get_parameter(f"{name}.bias").uniform_(-_BIAS_RANGE * gain, _BIAS_RANGE * gain)
    for module in (layer.self_attn, layer.conv_module):
        module.weighted_mean.weights.normal_(std=_MEAN_STD)
    filters = layer.conv_module.depthwise_conv.weight
    if is_quick:
        draw_narrow_(filters, norm=1.0)
    else:
        filters[:, :, torch.arange(filters.shape[2]) != filters.shape[2] // 2] *= _SIDE_TAP_GAIN
    positions = layer.self_attn.rel_pos.weight.normal_(std=_POSITION_STD)
    for _ in range(_SMOOTHINGS):  # over neighbouring frequencies
        positions.add_(positions.roll(1, dims=2)).div_(math.sqrt(2))
