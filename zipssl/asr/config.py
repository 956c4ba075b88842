"""Which heads a recogniser has, and their sizes and loss weights. This imports no torch, so `--help` is quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from pathlib import Path
from typing import Literal, get_args

from zipssl.config import flag, option
from zipssl.errors import UserError

Head = Literal["transducer", "ctc", "attention"]
TokenKind = Literal["auto", "char", "bpe"]

PREDICTOR_GROUP_SIZE = 4  # Channels in each group of the transducer decoder's convolution.
FULL_WIDTH = 512  # The width of icefall's heads, and the most that ours take by default.
_TRANSDUCER, _ATTENTION, _ICEFALL = "transducer head", "attention head", "a checkpoint of icefall"
# The settings that each head's weights depend on. The first turns it on.
_SHAPES: dict[Head, tuple[str, ...]] = {
    "transducer": ("use_transducer", "decoder_dim", "joiner_dim", "context_size"),
    "ctc": ("use_ctc",),
    "attention": (
        "use_attention_decoder",
        *(
            f"attention_decoder_{name}"
            for name in ("dim", "attention_dim", "num_layers", "num_heads", "feedforward_dim")
        ),
    ),
}
SHAPE_SETTINGS = tuple(name for names in _SHAPES.values() for name in names)


@dataclass(frozen=True)
class HeadSettings:
    """Sizes left as None follow the encoder's width: see `default_width`."""

    use_ctc: bool | None = option(None, "train a CTC head (default: 1, unless --use-transducer is 1)")
    use_transducer: bool | None = option(None, "train a pruned transducer head (default: 0)")
    use_attention_decoder: bool | None = option(None, "train an attention decoder, mainly to rescore (default: 0)")
    ctc_loss_scale: float | None = option(None, "weight of the CTC loss (default: 1 alone, else 0.2)", above=0)

    decoder_dim: int | None = option(None, "embedding width (default: the encoder's, to 512)", _TRANSDUCER, at_least=4)
    joiner_dim: int | None = option(None, "joiner width (default: the encoder's, to 512)", _TRANSDUCER, at_least=1)
    context_size: int = option(2, "previous tokens that the decoder sees", _TRANSDUCER, at_least=1)
    prune_range: int = option(5, "token positions kept for each frame", _TRANSDUCER, at_least=2)
    simple_loss_scale: float = option(0.5, "weight of the simple loss after warm-up", _TRANSDUCER, above=0)
    lm_scale: float = option(0.25, "share of the decoder alone in the simple loss", _TRANSDUCER, at_least=0)
    am_scale: float = option(0.0, "share of the encoder alone in the simple loss", _TRANSDUCER, at_least=0)
    transducer_backend: Literal["auto", "torch", "k2"] = option("auto", "auto takes k2 if it imports", _TRANSDUCER)

    attention_decoder_loss_scale: float = option(0.8, "weight of its loss beside another head", _ATTENTION, above=0)
    attention_decoder_dim: int | None = option(None, "width (default: the encoder's, to 512)", _ATTENTION, at_least=2)
    attention_decoder_attention_dim: int | None = option(None, "(default: the width)", _ATTENTION, at_least=1)
    attention_decoder_num_layers: int | None = option(None, "layers (default: 2 to 6)", _ATTENTION, at_least=1)
    attention_decoder_num_heads: int | None = option(None, "heads (default: 4 or 8)", _ATTENTION, at_least=1)
    attention_decoder_feedforward_dim: int | None = option(None, "(default: 4 x width)", _ATTENTION, at_least=1)

    def __post_init__(self) -> None:
        self._settle_heads()
        if self.lm_scale + self.am_scale >= 1:
            raise UserError("--lm-scale and --am-scale add up to 1 or more.", "Lower them; 0.25 and 0 are usual.")
        if self.decoder_dim and self.decoder_dim % PREDICTOR_GROUP_SIZE:
            raise UserError(f"--decoder-dim cannot be {self.decoder_dim}.", "Give a multiple of 4.")

    def _settle_heads(self) -> None:
        defaults = {"use_ctc": not self.use_transducer, "use_transducer": False, "use_attention_decoder": False}
        for name, default in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        if not self.names:
            raise UserError("Every head is off.", "Give --use-ctc 1, --use-transducer 1 or --use-attention-decoder 1.")

    def over(self, kept: "HeadSettings | None") -> "HeadSettings":
        """These flags, with the choice of heads and the sizes that they leave open taken from heads that are kept."""
        values = dict(vars(self))
        for head, (switch, *sizes) in _SHAPES.items() if kept else ():
            if kept and head in kept.names and values[switch] is not False:
                values |= {name: self._kept_size(name, getattr(kept, name)) for name in sizes} | {switch: True}
            values[switch] = bool(values[switch])
        return HeadSettings(**values)

    def _kept_size(self, name: str, size: int | None) -> int | None:
        if (given := getattr(self, name)) not in (size, getattr(HeadSettings, name)):
            raise UserError(
                f"{flag(name)} {given} does not fit the heads that are kept.", "Drop it, or --keep-heads 0."
            )
        return size

    @property
    def names(self) -> tuple[Head, ...]:
        """The heads in use. The first is the one that decoding takes by default."""
        is_used = (self.use_transducer, self.use_ctc, self.use_attention_decoder)
        return tuple(compress(get_args(Head), is_used))

    def loss_weights(self, warmup: float = 1.0) -> dict[str, float]:
        """The weight of each loss, `warmup` of the way through the warm-up."""
        alone, weights = len(self.names) == 1, {}
        if self.use_transducer:
            weights["simple_loss"] = 1 - warmup * (1 - self.simple_loss_scale)
            weights["pruned_loss"] = 0.1 + 0.9 * warmup
        if self.use_ctc:
            weights["ctc_loss"] = self.ctc_loss_scale or (1.0 if alone else 0.2)
        if self.use_attention_decoder:
            weights["attention_loss"] = 1.0 if alone else self.attention_decoder_loss_scale
        return weights


@dataclass(frozen=True)
class HeadFlags(HeadSettings):
    """As they were given: a head that no flag names stays None until `over`."""

    def _settle_heads(self) -> None:
        pass


@dataclass(frozen=True)
class IcefallSettings:
    """What a checkpoint of icefall may not say about itself."""

    lang_dir: Path | None = option(
        None,
        "its bpe.model or tokens.txt, or their folder (default: beside it, or in data/lang* above it)",
        _ICEFALL,
        aliases=["--tokens", "--bpe-model"],
    )
    num_heads: tuple[int, ...] | None = option(None, "per stack (default: from its sizes)", _ICEFALL, at_least=1)
    attention_decoder_num_heads: int | None = option(None, "(default: 8)", _ICEFALL, at_least=1)


def default_width(encoder_dim: int) -> int:
    """The default width of a head: the encoder's, rounded up to a multiple of 8, and no more than icefall's."""
    return min(-(-encoder_dim // 8) * 8, FULL_WIDTH)


def min_frames(tokens: Sequence[int], heads: HeadSettings) -> int:
    """The fewest encoder frames that give these tokens a finite loss.

    CTC needs a frame per token and a blank between repeats. The other two heads can emit any number from one frame.
    """
    if not heads.use_ctc:
        return 1
    return max(len(tokens) + sum(first == second for first, second in pairwise(tokens)), 1)
