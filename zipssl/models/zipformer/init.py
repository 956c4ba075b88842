"""`--first-weights quick`: an initialisation for runs of thousands of updates, rather than hundreds of thousands.

icefall's leaves every branch small and nearly linear, and ScaledAdam changes a tensor's size only slowly. This one
starts near the sizes that training arrives at.
"""

import torch
from torch import nn

from zipssl.models.depthwise import draw_narrow_
from zipssl.models.frontends.fbank import FbankFrontend
from zipssl.models.zipformer.causal import ChunkCausalConv, split_filter
from zipssl.models.zipformer.layer import Bypass, Convolution, FeedForward, NonlinAttention, SelfAttention

_INPUT_GAINS = {FeedForward: 4.0, Convolution: 2.0}
_OUTPUT_GAINS = {FeedForward: 3.0, Convolution: 6.0, NonlinAttention: 3.0, SelfAttention: 3.0}
_FRONTEND_GAIN = 1.5
_BYPASS_SCALE = 0.9  # the least that the regularisers allow at first
_FILTER_NORM = 3.0


@torch.no_grad()
def apply_quick_init(encoder: nn.Module) -> None:
    for module in encoder.modules():
        for gains, name in ((_INPUT_GAINS, "in_proj.weight"), (_OUTPUT_GAINS, "out_proj.weight")):
            if gain := gains.get(type(module)):
                module.get_parameter(name).mul_(gain)
        if isinstance(module, FbankFrontend):
            module.projection.weight.mul_(_FRONTEND_GAIN)
        elif isinstance(module, Bypass):
            module.bypass_scale.fill_(_BYPASS_SCALE)
        elif isinstance(module, Convolution):
            conv = module.depthwise_conv
            if isinstance(conv, ChunkCausalConv):
                filters = draw_narrow_(torch.empty_like(conv.chunkwise_conv.weight), _FILTER_NORM)
                conv.load_state_dict(split_filter(filters, conv.get_parameter("causal_conv.bias")))
            else:
                draw_narrow_(conv.weight, _FILTER_NORM)
