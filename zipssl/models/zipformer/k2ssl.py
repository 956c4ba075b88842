"""k2SSL's names for the encoder's tensors, and the sizes that follow from their shapes."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from zipssl.errors import UserError
from zipssl.models.renaming import Renames, renamed
from zipssl.models.zipformer.config import PRESETS, ZipformerConfig

_FIRST_CONVOLUTION = "feature_extractor.conv_layers.0.0.weight"
STACK_RENAMES = (
    (r"encoder\.encoders\.(\d+)\.(?:encoder\.)?", r"stacks.\1."),
    (r"encoder\.downsample_output\.", "downsample_output."),
)
_RENAMES = (
    (r"mask_emb$", "mask_emb"),
    (r"feature_extractor\.conv_layers\.(\d+)\.0\.", r"frontend.convs.\1."),
    (r"feature_extractor\.conv_layers\.(\d+)\.2\.(?:1\.)?", r"frontend.norms.\1."),
    (r"layer_norm\.", "frontend.layer_norm."),
    (r"post_extract_proj\.", "frontend.projection."),
    *STACK_RENAMES,
)
_USUAL_POS_HEAD_DIM = 4
_ASR_UNMASKED = {  # by the widths of icefall's medium and large recognisers
    (192, 256, 384, 512, 384, 256): (192, 192, 256, 256, 256, 192),
    (192, 256, 512, 768, 512, 256): (192, 192, 256, 320, 256, 192),
}


def split_state(reference: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]] | None:
    """Return the tensors that the encoder uses, under our names, and those outside it. None if not from k2SSL."""
    # A fine-tuned model holds the pretrained one as its `encoder`.
    prefix = next((prefix for prefix in ("", "encoder.") if prefix + _FIRST_CONVOLUTION in reference), None)
    if prefix is None:
        return None
    encoder, rest = split_by(
        _RENAMES, {k.removeprefix(prefix): v for k, v in reference.items() if k.startswith(prefix)}
    )
    return encoder, rest | {key: tensor for key, tensor in reference.items() if not key.startswith(prefix)}


def split_by(renames: Renames, reference: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    encoder, rest = {}, {}
    for key, tensor in reference.items():
        if (name := renamed(key, renames)) is None:
            rest[key] = tensor
        elif not _is_unused(name, tensor):
            encoder[name] = tensor
    return encoder, rest


def rename(key: str) -> str | None:
    return renamed(key, _RENAMES)


def infer_config(state: Mapping[str, Tensor], flags: Mapping[str, object]) -> ZipformerConfig:
    """`state` has our names. The training flags saved beside it supply what the shapes do not show."""
    return replace(
        infer_stacks(state, flags, "waveform"),
        extractor_dim=len(state["frontend.convs.0.weight"]),
        extractor_mode="layer_norm" if "frontend.norms.1.weight" in state else "default",
        conv_bias="frontend.convs.0.bias" in state,
        do_normalize=bool(flags.get("do_normalize", False)),
        feature_grad_mult=float(str(flags.get("feature_grad_mult", 1.0))),
        dropout_input=float(str(flags.get("dropout_input", 0.0))),
    )


def infer_stacks(state: Mapping[str, Tensor], flags: Mapping[str, object], frontend: str) -> ZipformerConfig:
    """All but the front end's own settings."""
    layers = {
        (int(found[1]), int(found[2])) for key in state if (found := re.match(r"stacks\.(\d+)\.layers\.(\d+)", key))
    }
    stacks = range(len({stack for stack, _ in layers}))

    def sizes(name: str, axis: int = 0) -> tuple[int, ...]:
        return tuple(state[f"stacks.{stack}.layers.0.{name}.weight"].shape[axis] for stack in stacks)

    is_causal = "stacks.0.layers.0.conv_module1.depthwise_conv.causal_conv.weight" in state
    widths, position_dims = sizes("feed_forward2.in_proj", 1), sizes("self_attn_weights.linear_pos")
    num_heads = _per_stack(flags, "num_heads", len(stacks))
    if num_heads is None:
        pos_head_dim = (_per_stack(flags, "pos_head_dim", len(stacks)) or (_USUAL_POS_HEAD_DIM,))[0]
        if any(size % pos_head_dim for size in position_dims):
            raise UserError(
                "This checkpoint does not say how many attention heads it has",
                "Give --num-heads, or the file that training wrote, which holds its flags",
            )
        num_heads = tuple(size // pos_head_dim for size in position_dims)
    elif len(num_heads) != len(stacks) or any(
        size % count for size, count in zip(position_dims, num_heads, strict=True)
    ):
        raise UserError(f"These weights cannot have {flags['num_heads']} attention heads", "Correct --num-heads")
    preset_unmasked = {preset.encoder_dim: preset.encoder_unmasked_dim for preset in PRESETS.values()} | _ASR_UNMASKED
    return ZipformerConfig(
        frontend=frontend,
        downsampling_factor=tuple(len(state.get(f"stacks.{stack}.downsample.bias", [1])) for stack in stacks),
        num_encoder_layers=tuple(sum(owner == stack for owner, _ in layers) for stack in stacks),
        encoder_dim=widths,
        encoder_unmasked_dim=_per_stack(flags, "encoder_unmasked_dim", len(stacks))
        or preset_unmasked.get(widths, widths),
        feedforward_dim=sizes("feed_forward2.in_proj"),
        num_heads=num_heads,
        cnn_module_kernel=sizes("conv_module1.depthwise_conv" + ".chunkwise_conv" * is_causal, 2),
        causal=is_causal,
        query_head_dim=(sizes("self_attn_weights.in_proj")[0] - position_dims[0]) // (2 * num_heads[0]),
        value_head_dim=sizes("self_attn1.in_proj")[0] // num_heads[0],
        pos_head_dim=position_dims[0] // num_heads[0],
        pos_dim=sizes("self_attn_weights.linear_pos", 1)[0],
        output_downsampling_factor=len(state.get("downsample_output.bias", [1])),
    )


def _is_unused(name: str, tensor: Tensor) -> bool:
    """The reference never reads a layer's own `bypass_scale`, and a mean over one frame needs no weight."""
    unused_scale = re.fullmatch(r"stacks\.\d+\.layers\.\d+\.bypass_scale", name) is not None
    return unused_scale or (name == "downsample_output.bias" and tensor.numel() == 1)


def _per_stack(flags: Mapping[str, object], name: str, num_stacks: int) -> tuple[int, ...] | None:
    """icefall keeps these as text, such as "4,4,8", where one number stands for every stack."""
    if name not in flags:
        return None
    sizes = tuple(map(int, re.findall(r"\d+", str(flags[name]))))
    return sizes * num_stacks if len(sizes) == 1 else sizes
