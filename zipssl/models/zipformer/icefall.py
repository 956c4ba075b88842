"""The encoder of icefall's supervised `zipformer` recipe. Its stacks are named as k2SSL's are."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from zipssl.audio.rates import NUM_MEL_BINS
from zipssl.errors import UserError
from zipssl.messages import warn
from zipssl.models.config import EncoderConfig
from zipssl.models.frontends.conv2d import BANDS, CHANNELS, Conv2dFrontend
from zipssl.models.zipformer import k2ssl
from zipssl.models.zipformer.config import ZipformerConfig

_REQUIRED = (
    "encoder_embed.convnext.depthwise_conv.weight",
    "encoder.encoders.0.layers.0.self_attn_weights.linear_pos.weight",
)
_RENAMES = (
    (r"encoder_embed\.conv\.0\.", "frontend.convs.0."),
    (r"encoder_embed\.conv\.4\.", "frontend.convs.1."),
    (r"encoder_embed\.conv\.7\.", "frontend.convs.2."),
    (r"encoder_embed\.(?:convnext\.)?", "frontend."),
    *k2ssl.STACK_RENAMES,
)
# icefall's other networks, each by a part of a key that tells it from those below it.
_OTHER_NETWORKS = {
    ".self_attn.qkp_in_proj.": "a Zapformer",
    ".emformer_layers.": "an Emformer",
    ".lstm.": "an LSTM",
    ".feed_forward_macaron.": "a Conformer",
    "tdnn": "a TDNN",
}
_CHUNK_FLAGS = ("chunk_size", "left_context_frames")
_USUAL_HEAD_DIMS = (32, 12)  # of queries and of values
_TYPICAL_NATS = -7.0  # the mean of read speech's filterbank


def split_state(reference: Mapping[str, Tensor], name: str) -> tuple[dict[str, Tensor], dict[str, Tensor]] | None:
    """Return the encoder's tensors, under our names, and the heads', under icefall's. None if not from icefall."""
    if not all(key in reference for key in _REQUIRED):
        if network := _other_network(reference):
            raise UserError(
                f"{name} holds {network}, which is another network than the Zipformer of icefall's `zipformer` recipe",
                "Give a checkpoint of that recipe",
            )
        return None
    if (bands := reference["encoder_embed.out.weight"].shape[1] // CHANNELS) != BANDS:
        raise UserError(
            f"{name} reads a filterbank of {4 * bands + 3} to {4 * bands + 6} bins",
            "Give a model that was trained on the usual 80",
        )
    encoder, heads = k2ssl.split_by(_RENAMES, reference)
    return encoder | {"mask_emb": torch.zeros(len(encoder["frontend.out.weight"]))}, heads


def infer_config(state: Mapping[str, Tensor], flags: Mapping[str, object], name: str) -> ZipformerConfig:
    config = k2ssl.infer_stacks(state, flags, "conv2d")
    if "num_heads" not in flags and (config.query_head_dim, config.value_head_dim) != _USUAL_HEAD_DIMS:
        warn(
            f"{name} does not say how many attention heads it has, and its sizes are unusual. "
            f"Taking {','.join(map(str, config.num_heads))}; if its output is nonsense, give --num-heads"
        )
    lists = {key: re.findall(r"-?\d+", str(flags[key])) for key in _CHUNK_FLAGS if key in flags and config.causal}
    return config.with_flags({key: tuple(map(int, values)) for key, values in lists.items()})


def mask_embedding(config: EncoderConfig, state: Mapping[str, Tensor]) -> Tensor:
    """icefall has none. This is the front end's frame for flat input, which the layers know from SpecAugment."""
    with torch.device("meta"):
        frontend = Conv2dFrontend(config, config.input_dim)
    weights = {name: state[f"frontend.{name}"].double() for name, _ in frontend.named_parameters()}
    length = frontend.spec.input_length(2 * frontend.lookahead_frames + 1)
    flat = torch.full((1, length, NUM_MEL_BINS), _TYPICAL_NATS, dtype=torch.float64)
    frames = torch.func.functional_call(frontend, weights, (flat, torch.tensor([length]), False)).frames
    # Rounded, so that it is the same on every machine: a teacher is identified by a hash of its weights.
    return frames[0, frontend.lookahead_frames].half().float()


def _other_network(reference: Mapping[str, Tensor]) -> str | None:
    if all(
        any(key.startswith(start) for key in reference) for start in ("encoder.encoder_embed.", "encoder.encoders.")
    ):
        return "the first Zipformer (pruned_transducer_stateless7)"
    return next((name for part, name in _OTHER_NETWORKS.items() if any(part in key for key in reference)), None)
