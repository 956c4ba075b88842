"""The flags that size an encoder. This imports no torch, so `--help` is quick."""

from dataclasses import dataclass
from typing import Literal

from zipssl.config import option

_GROUP = "encoder (default: the preset's, or the checkpoint's)"
FamilyName = Literal["zipformer", "zapformer"]
FrontendName = Literal["fbank", "waveform", "conv2d"]
ModelSize = Literal["tiny", "mini", "small", "base", "large"]
PerStack = tuple[int, ...] | None


@dataclass(frozen=True)
class EncoderSettings:
    encoder: FamilyName | None = option(None, "the family (default: zipformer)", _GROUP)
    frontend: FrontendName | None = option(
        None, "a projection of filterbanks, k2SSL's convolutions, or icefall's", _GROUP
    )
    num_encoder_layers: PerStack = option(None, "layers per stack", _GROUP, at_least=1)
    downsampling_factor: PerStack = option(None, "downsampling per stack", _GROUP, at_least=1)
    encoder_dim: PerStack = option(None, "width per stack", _GROUP, at_least=1)
    residual_dim: int | None = option(None, "width of a zapformer's residual stream", _GROUP, at_least=1)
    encoder_unmasked_dim: PerStack = option(None, "channels per stack that are never dropped", _GROUP, at_least=1)
    feedforward_dim: PerStack = option(None, "feed-forward width per stack", _GROUP, at_least=1)
    num_heads: PerStack = option(None, "attention heads per stack", _GROUP, at_least=1)
    cnn_module_kernel: PerStack = option(None, "convolution kernel per stack", _GROUP, at_least=1)
    query_head_dim: int | None = option(None, "query and key size per head", _GROUP, at_least=1)
    value_head_dim: int | None = option(None, "value size per head", _GROUP, at_least=1)
    pos_head_dim: int | None = option(None, "position query size per head", _GROUP, at_least=1)
    pos_dim: int | None = option(None, "size of the position encoding", _GROUP, at_least=2)
    causal: bool | None = option(None, "see only the past and the present chunk, so that the model can stream", _GROUP)
    chunk_size: tuple[int, ...] | None = option(
        None, "with --causal: 50 Hz frames in a chunk, drawn for each batch; -1 for all (default: 16,32,64,-1)", _GROUP
    )
    left_context_frames: tuple[int, ...] | None = option(
        None, "with --causal: frames seen before a chunk, drawn likewise (default: 64,128,256,-1)", _GROUP
    )
    extractor_mode: Literal["default", "layer_norm"] | None = option(None, "norms of the waveform front end", _GROUP)
    conv_bias: bool | None = option(None, "biases in the waveform front end", _GROUP)
    do_normalize: bool | None = option(None, "standardise each waveform", _GROUP)
    feature_grad_mult: float | None = option(None, "gradient factor of the waveform front end", _GROUP, at_least=0)
    dropout_input: float | None = option(None, "dropout after the front end", _GROUP, at_least=0, at_most=0.99)
    first_weights: Literal["published", "quick"] | None = option(
        None, "icefall's small first weights, or larger ones that suit a short run", _GROUP
    )
