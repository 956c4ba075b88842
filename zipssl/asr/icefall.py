"""A recogniser out of a checkpoint of icefall's supervised `zipformer` recipe: its heads, tokens and averaging."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from zipssl import hub
from zipssl.asr.config import HeadSettings
from zipssl.asr.heads.attention import BOUNDARY_ID
from zipssl.asr.record import AsrRecord
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import TOKEN_FILES, Tokenizer, find_token_file, read_model_tokens
from zipssl.checkpoint import Checkpoint, find_checkpoint, read_checkpoint_file, tensors_of
from zipssl.errors import UserError
from zipssl.messages import say, warn
from zipssl.models.pretrained import SavedEncoder
from zipssl.models.registry import config_to_dict
from zipssl.models.renaming import renamed

_LAYER, _OUR_LAYER = r"attention_decoder\.decoder\.layers\.(\d+)\.", r"attention.layers.\1."
_RENAMES = (
    (r"ctc_output\.1\.", "ctc.output."),
    (r"joiner\.output_linear\.", "transducer.output."),
    (r"joiner\.", "transducer."),
    (r"(decoder|simple_am_proj|simple_lm_proj)\.", r"transducer.\1."),
    (r"attention_decoder\.decoder\.embed\.", "attention.embedding."),
    (r"attention_decoder\.decoder\.output_layer\.", "attention.output."),
    *(
        (_LAYER + theirs, _OUR_LAYER + ours)
        for theirs, ours in {
            "norm_self_attn": "norms.0",
            "norm_src_attn": "norms.1",
            "norm_ff": "norms.2",
            r"feed_forward\.0": "expand",
            r"feed_forward\.3": "contract",
            **{
                rf"{source}_attn\.{linear}": f"{our_source}_attention.{our_linear}"
                for source, our_source in (("self", "self"), ("src", "cross"))
                for linear, our_linear in zip(
                    ("linear_q", "linear_k", "linear_v", "out_proj"), ("query", "key", "value", "output"), strict=True
                )
            },
        }.items()
    ),
)
_OUTPUTS = ("joiner.output_linear.weight", "ctc_output.1.weight")
_BOUNDARY_ID = 1  # <sos/eos>
_USUAL_ATTENTION_DIM, _USUAL_ATTENTION_HEADS = 512, 8
_LONGEST_EXAMPLE_S = 20.0
_PUNCTUATION = ",?，。"
_FOLDERS_SEARCHED = 3  # a recipe's checkpoints are in zipformer/exp, beside data
TOKENS_REMEDY = "Give --lang-dir with the model's bpe.model or tokens.txt, or put either beside the checkpoint"


def vocab_size(saved: SavedEncoder) -> int:
    if not (sizes := [len(saved.head_state[key]) for key in _OUTPUTS if key in saved.head_state]):
        raise UserError(f"{saved.name} has neither a transducer nor a CTC head", "Fine-tune it, with --init")
    return sizes[0]


def read_tokens(saved: SavedEncoder, name: Path) -> Tokenizer:
    """The model's tokens, from a file or a folder that the user names."""
    tokenizer = read_model_tokens(find_token_file(name))
    if tokenizer.vocab_size != (wanted := vocab_size(saved)):
        raise UserError(
            f"{hub.address(name)} has {tokenizer.vocab_size} tokens, and {saved.name} has {wanted}", TOKENS_REMEDY
        )
    return tokenizer


def find_tokens(saved: SavedEncoder) -> tuple[Tokenizer, Path]:
    """The nearest tokens of the right size, beside the checkpoint or in a data/lang* folder above it."""
    size, passed_over = vocab_size(saved), []
    above = hub.folders_above(hub.pinned(saved.source, saved.path))[:_FOLDERS_SEARCHED]
    for folders in [above[:1], *(_lang_dirs(folder, size) for folder in above)]:
        found: dict[tuple[str, ...], tuple[Tokenizer, Path]] = {}
        for name in (folder / file for folder in folders for file in TOKEN_FILES):
            if hub.find(name):
                try:
                    tokenizer = read_tokens(saved, name)
                    found.setdefault(tokenizer.symbols, (tokenizer, name))
                except UserError as error:
                    passed_over.append(error.cause.rstrip("."))
        if len(found) > 1:
            names = " and ".join(hub.address(name) for _, name in found.values())
            raise UserError(f"{names} differ, and either could be the tokens of {saved.name}", TOKENS_REMEDY)
        if found:
            return next(iter(found.values()))
    detail = f" ({'; '.join(passed_over[:3])})" if passed_over else ""
    raise UserError(f"{saved.name} is icefall's, and its {size} tokens are not beside it{detail}", TOKENS_REMEDY)


def _lang_dirs(folder: Path, size: int) -> list[Path]:
    if hub.is_hub(folder):  # asking by name needs no listing, and so works from the cache alone
        return [folder / "data" / name for name in (f"lang_bpe_{size}", "lang_char")]
    return sorted((folder / "data").glob("lang*"))


def with_heads(saved: SavedEncoder, tokenizer: Tokenizer, attention_heads: int | None) -> SavedEncoder:
    """As if it had been fine-tuned here."""
    state = {name: tensor for key, tensor in saved.head_state.items() if (name := renamed(key, _RENAMES))}
    try:
        heads = HeadSettings(use_ctc="ctc.output.weight" in state, use_transducer="transducer.output.weight" in state)
        if heads.use_transducer:
            heads = replace(
                heads,
                decoder_dim=state["transducer.decoder.embedding.weight"].shape[1],
                joiner_dim=state["transducer.output.weight"].shape[1],
                context_size=state.get("transducer.decoder.conv.weight", torch.empty(1)).shape[-1],
            )
        if "attention.output.weight" in state:
            heads = _with_attention(heads, state, _attention_heads(saved, state, attention_heads))
    except (KeyError, IndexError) as error:
        raise UserError(f"{saved.name} holds only part of a head ({error})", "Give the whole checkpoint") from error
    state = {name: tensor for name, tensor in state.items() if name.partition(".")[0] in heads.names}
    has_punctuation = any(mark in symbol for symbol in tokenizer.symbols for mark in _PUNCTUATION)
    record = AsrRecord(heads, tokenizer, Normalisation(tokenizer.case, has_punctuation), _LONGEST_EXAMPLE_S)
    weights = {f"encoder.{name}": tensor for name, tensor in saved.state.items()} | state
    checkpoint = Checkpoint("finetune", weights, config_to_dict(saved.config), record.to_dict())
    return replace(saved, head_state=state, checkpoint=checkpoint)


def _attention_heads(saved: SavedEncoder, state: Mapping[str, Tensor], given: int | None) -> int | None:
    """None if there is no telling."""
    if count := given or saved.flags.get("attention_decoder_num_heads"):
        return int(str(count))
    width = len(state["attention.layers.0.self_attention.query.weight"])
    guess = None if width % _USUAL_ATTENTION_HEADS else _USUAL_ATTENTION_HEADS
    if width != _USUAL_ATTENTION_DIM:
        outcome = f"Taking {guess}" if guess else "It is left out"
        warn(
            f"{saved.name} does not say how many heads its attention decoder has. {outcome}; "
            "see --attention-decoder-num-heads"
        )
    return guess


def _with_attention(heads: HeadSettings, state: dict[str, Tensor], num_heads: int | None) -> HeadSettings:
    """Also changes the decoder's tensors in `state` to our conventions, which leaves its function as it was."""
    if num_heads is None:
        return heads
    for name in [name for name in state if name.endswith("_attention.key.bias")]:
        del state[name]  # softmax cancels it
    order = torch.arange(len(state["attention.output.weight"]))
    order[BOUNDARY_ID], order[_BOUNDARY_ID] = _BOUNDARY_ID, BOUNDARY_ID
    for name in ("attention.embedding.weight", "attention.output.weight", "attention.output.bias"):
        state[name] = state[name][order]
    feedforward_dim, dim = state["attention.layers.0.expand.weight"].shape
    return replace(
        heads,
        use_attention_decoder=True,
        attention_decoder_dim=dim,
        attention_decoder_attention_dim=len(state["attention.layers.0.self_attention.query.weight"]),
        attention_decoder_num_layers=sum(name.endswith(".expand.weight") for name in state),
        attention_decoder_num_heads=num_heads,
        attention_decoder_feedforward_dim=feedforward_dim,
    )


def averaged_weights(saved: SavedEncoder, count: int) -> dict[str, Tensor]:
    """icefall's `--epoch E --avg COUNT`: the mean over those epochs, from the running averages at their two ends."""
    epoch = re.fullmatch(r"epoch-(\d+)\.pt", saved.source.name)
    if not epoch or int(epoch[1]) <= count:
        raise UserError(
            f"--avg {count} needs an epoch-E.pt of icefall with E over {count}, and this is {saved.name}",
            "Leave out --avg: a published pretrained.pt is already an average",
        )
    first_name = saved.source.with_name(f"epoch-{int(epoch[1]) - count}.pt")
    (start, first), (end, last) = (_running_average(path) for path in (find_checkpoint(first_name), saved.path))
    shapes = [{key: tensor.shape for key, tensor in weights.items()} for weights in (first, last)]
    if start >= end or shapes[0] != shapes[1]:
        raise UserError(f"{hub.address(first_name)} is not from earlier in the run of {saved.name}", "Leave out --avg")
    say(f"Averaging the weights of updates {start} to {end}")
    return {key: ((end * last[key].double() - start * first[key].double()) / (end - start)).float() for key in last}


def _running_average(path: Path) -> tuple[int, dict[str, Tensor]]:
    """The updates that it covers, and the weights."""
    match read_checkpoint_file(path):
        case {"model_avg": weights, "batch_idx_train": int(updates), "average_period": int(period)} if period > 0:
            return updates // period * period, tensors_of(weights)
    raise UserError(
        f"{path} has no running average, which only the files of icefall's training hold", "Leave out --avg"
    )
