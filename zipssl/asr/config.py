"""Which heads a recogniser has, and their sizes and loss weights. This imports no torch, so `--help` is quick."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Literal, get_args

from zipssl.config import option
from zipssl.errors import UserError

Head = Literal["transducer", "ctc", "attention"]
TokenKind = Literal["auto", "char", "bpe"]

PREDICTOR_GROUP_SIZE = 4  # Channels in each group of the transducer decoder's convolution.
FULL_WIDTH = 512  # The width of icefall's heads, and the most that ours take by default.
_TRANSDUCER, _ATTENTION = "transducer head", "attention head"


@dataclass(frozen=True)
class HeadSettings:
    """Sizes left as None follow the encoder's width: see `default_width`."""

    use_ctc: bool | None = option(None, "train a CTC head (default: 1, unless --use-transducer is 1)")
    use_transducer: bool = option(False, "train a pruned transducer head")
    use_attention_decoder: bool = option(False, "train an attention decoder, mainly to rescore another head")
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
    attention_decoder_num_layers: int | None = option(None, "layers (default: 2 to 6)", _ATTENTION, at_least=1)
    attention_decoder_num_heads: int | None = option(None, "heads (default: 4 or 8)", _ATTENTION, at_least=1)
    attention_decoder_feedforward_dim: int | None = option(None, "(default: 4 x width)", _ATTENTION, at_least=1)

    def __post_init__(self) -> None:
        if self.use_ctc is None:
            object.__setattr__(self, "use_ctc", not self.use_transducer)
        if not self.names:
            raise UserError("Every head is off.", "Give --use-ctc 1, --use-transducer 1 or --use-attention-decoder 1.")
        if self.lm_scale + self.am_scale >= 1:
            raise UserError("--lm-scale and --am-scale add up to 1 or more.", "Lower them; 0.25 and 0 are usual.")
        if self.decoder_dim and self.decoder_dim % PREDICTOR_GROUP_SIZE:
            raise UserError(f"--decoder-dim cannot be {self.decoder_dim}.", "Give a multiple of 4.")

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
