"""Choosing the encoder: from a checkpoint, a preset or the corpus, and then the flags."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from zipcore.errors import UserError
from zipcore.masking import Corruption
from zipcore.rates import FRAME_HOP_SAMPLES
from zipcore.settings import flag, option
from zipcore.zipformer.config import PRESETS, WAVEFORM_KERNELS_AND_STRIDES, EncoderConfig

if TYPE_CHECKING:
    from zipcore.pretrained import SavedEncoder

_GROUP = "encoder (default: the preset's, or the checkpoint's)"
_PRESET_FROM_HOURS = {"tiny": 0, "small": 50, "base": 500}
# These change how an encoder trains, and not what its weights mean.
_FREE_OF_WEIGHTS = {"encoder_unmasked_dim", "feature_grad_mult", "dropout_input", "first_weights"}
PerStack = tuple[int, ...] | None


@dataclass(frozen=True)
class EncoderSettings:
    frontend: Literal["fbank", "waveform"] | None = option(None, "filterbanks, or k2SSL's convolutions", _GROUP)
    num_encoder_layers: PerStack = option(None, "layers per stack", _GROUP, at_least=1)
    downsampling_factor: PerStack = option(None, "downsampling per stack", _GROUP, at_least=1)
    encoder_dim: PerStack = option(None, "width per stack", _GROUP, at_least=1)
    encoder_unmasked_dim: PerStack = option(None, "channels per stack that are never dropped", _GROUP, at_least=1)
    feedforward_dim: PerStack = option(None, "feed-forward width per stack", _GROUP, at_least=1)
    num_heads: PerStack = option(None, "attention heads per stack", _GROUP, at_least=1)
    cnn_module_kernel: PerStack = option(None, "convolution kernel per stack", _GROUP, at_least=1)
    query_head_dim: int | None = option(None, "query and key size per head", _GROUP, at_least=1)
    value_head_dim: int | None = option(None, "value size per head", _GROUP, at_least=1)
    pos_head_dim: int | None = option(None, "position query size per head", _GROUP, at_least=1)
    pos_dim: int | None = option(None, "size of the position encoding", _GROUP, at_least=2)
    extractor_mode: Literal["default", "layer_norm"] | None = option(None, "norms of the waveform front end", _GROUP)
    conv_bias: bool | None = option(None, "biases in the waveform front end", _GROUP)
    do_normalize: bool | None = option(None, "standardise each waveform", _GROUP)
    feature_grad_mult: float | None = option(None, "gradient factor of the waveform front end", _GROUP, at_least=0)
    dropout_input: float | None = option(None, "dropout after the front end", _GROUP, at_least=0, at_most=0.99)
    first_weights: Literal["published", "quick"] | None = option(
        None, "icefall's small first weights, or larger ones that suit a short run", _GROUP
    )


def kept_preset(preset: Any, resumed: Mapping[str, Any] | None) -> Any:
    """A run keeps the defaults that it started with, whatever a later release has made of them."""
    saved = resumed.get("training", {}).get("preset") if resumed else None
    return dataclasses.replace(preset, **saved | {"corruption": Corruption(**saved["corruption"])}) if saved else preset


def choose_encoder(
    flags: EncoderSettings,
    preset: str | None,
    corpus_hours: float,
    resumed: Mapping[str, Any] | None,
    init: "SavedEncoder | None",
) -> tuple[EncoderConfig, str, str]:
    """The encoder, the preset whose settings suit it, and a line that tells the choice."""
    saved = EncoderConfig.from_dict(resumed["encoder"]) if resumed else init.config if init else None
    if saved is None:
        name = preset or [name for name, hours in _PRESET_FROM_HOURS.items() if corpus_hours >= hours][-1]
        config = _with_flags(PRESETS[name], flags)
        reason = "as asked" if preset else f"chosen for {corpus_hours:.3g} h of audio; see --model"
    else:
        config = _with_flags(_with_sizes(saved, PRESETS[preset]) if preset else saved, flags)
        reason = "from the checkpoint"
        if resumed is None:
            _check_fits(config, saved)
    # By size alone, so that a resume, which has only the sizes, gets the same settings.
    name = min(PRESETS, key=lambda each: abs(math.log(flops_per_frame(PRESETS[each]) / flops_per_frame(config))))
    size = name if config.encoder_dim == PRESETS[name].encoder_dim else f"sizes of its own, with the settings of {name}"
    return config, name, f"model: {size} ({reason}), {config.frontend} front end"


def flops_per_frame(config: EncoderConfig) -> float:
    """The layers' matrix products for one 50 Hz frame, forward only, attention's scores left out."""
    stacks = zip(
        config.num_encoder_layers,
        config.encoder_dim,
        config.feedforward_dim,
        config.num_heads,
        config.downsampling_factor,
        strict=True,
    )
    head_dim = 2 * config.query_head_dim + config.pos_head_dim + 4 * config.value_head_dim
    return sum(
        2 * layers * dim * (6 * feedforward + 9 * dim + heads * head_dim) / factor
        for layers, dim, feedforward, heads, factor in stacks
    )


def frontend_flops_per_frame(config: EncoderConfig) -> float:
    if config.frontend == "fbank":
        return 0.0
    outputs, flops = float(FRAME_HOP_SAMPLES), 0.0
    for index, (kernel, stride) in enumerate(WAVEFORM_KERNELS_AND_STRIDES):
        outputs /= stride
        flops += 2 * outputs * kernel * config.extractor_dim * (config.extractor_dim if index else 1)
    return flops


def encoder_identity(config: EncoderConfig) -> dict[str, Any]:
    return {flag(name): value for name, value in dataclasses.asdict(config).items() if name not in _FREE_OF_WEIGHTS}


def _with_sizes(config: EncoderConfig, sizes: EncoderConfig) -> EncoderConfig:
    per_stack: dict[str, Any] = {
        name: value for name, value in dataclasses.asdict(sizes).items() if isinstance(value, tuple)
    }
    return dataclasses.replace(config, **per_stack)


def _with_flags(config: EncoderConfig, flags: EncoderSettings) -> EncoderConfig:
    given = {name: value for name, value in dataclasses.asdict(flags).items() if value is not None}
    num_stacks = len(given.get("downsampling_factor", config.downsampling_factor))
    # As in icefall, one number stands for every stack.
    given |= {name: value * num_stacks for name, value in given.items() if isinstance(value, tuple) and len(value) == 1}
    if "encoder_dim" in given and "encoder_unmasked_dim" not in given:
        unmasked = config.encoder_unmasked_dim
        widths = given["encoder_dim"]
        given["encoder_unmasked_dim"] = tuple(map(min, unmasked, widths)) if len(unmasked) == len(widths) else widths
    return dataclasses.replace(config, **given)


def _check_fits(config: EncoderConfig, init: EncoderConfig) -> None:
    saved = encoder_identity(init)
    for name, value in encoder_identity(config).items():
        if value != saved[name]:
            raise UserError(
                f"the checkpoint given to --init has {name} {saved[name]}, and the flags ask for {value}",
                "Drop --model and the encoder's flags: --init brings its own sizes",
            )
