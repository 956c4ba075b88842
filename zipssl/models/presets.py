"""Choosing the encoder: from a checkpoint, a preset or the corpus's size, and then the flags."""

import math
from typing import NamedTuple

from zipssl.config import flag
from zipssl.errors import UserError
from zipssl.messages import format_duration
from zipssl.models.config import EncoderConfig
from zipssl.models.registry import DEFAULT_FAMILY, FAMILIES
from zipssl.models.settings import EncoderSettings

_PRESET_FROM_HOURS = {"tiny": 0, "mini": 2, "small": 50, "base": 500}


class EncoderChoice(NamedTuple):
    config: EncoderConfig
    size: str  # the nearest preset, whose training defaults apply
    note: str


def choose_encoder(
    flags: EncoderSettings, size: str | None, corpus_s: float, saved: EncoderConfig | None, is_resume: bool
) -> EncoderChoice:
    """`saved` is the encoder of the run being resumed, or of --init."""
    family = saved.family if saved else flags.encoder or DEFAULT_FAMILY
    if flags.encoder not in (None, family):
        raise UserError(
            f"{'the run' if is_resume else 'the checkpoint given to --init'} has --encoder {family}, "
            f"and the flags ask for {flags.encoder}",
            "Drop --encoder, or start a new run in another --exp-dir, without --init",
        )
    presets = FAMILIES[family].presets
    given = {name: value for name, value in vars(flags).items() if value is not None and name != "encoder"}
    if saved is None:
        name = size or [name for name, hours in _PRESET_FROM_HOURS.items() if corpus_s / 3600 >= hours][-1]
        config = presets[name].with_flags(given)
        reason = "as asked" if size else f"chosen for {format_duration(corpus_s)} of audio; see --model"
    else:
        config = (saved.with_flags(presets[size].sizes()) if size else saved).with_flags(given)
        reason = "from the checkpoint"
        if not is_resume:  # a resume compares its whole identity later
            _check_weights_fit(config, saved)
        elif given.get("causal") and not vars(saved)["causal"]:  # which an older release saved without this field
            raise UserError(
                "--causal 1 cannot resume a run that is not causal", "Give another --exp-dir, and its model as --init"
            )
    # Chosen by cost alone, so that a resume, which knows only the sizes, gets the same training defaults.
    flops = config.layer_flops_per_frame()
    # Sizes of a user's own never count as mini: that would take some from small's rates to ten times as much.
    names = [each for each in presets if each != "mini" or config.sizes() == presets[each].sizes()]
    name = min(names, key=lambda each: abs(math.log(presets[each].layer_flops_per_frame() / flops)))
    shown = name if config.sizes() == presets[name].sizes() else f"sizes of its own, with the settings of {name}"
    parts = [f"model: {shown} ({reason})", family, f"{config.frontend} front end", *config.remarks()]
    return EncoderChoice(config, name, ", ".join(parts))


def _check_weights_fit(config: EncoderConfig, init: EncoderConfig) -> None:
    saved = init.identity()
    for name, value in config.identity().items():
        if value != saved[name] and not config.can_start_from(name, saved[name]):
            raise UserError(
                f"the checkpoint given to --init has {flag(name)} {saved[name]}, and the flags ask for {value}",
                "Drop --model and the encoder's flags: --init brings its own sizes",
            )
