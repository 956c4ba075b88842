"""How to decode: the flags that decode and transcribe share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from zipssl.asr.config import Head
from zipssl.config import option
from zipssl.errors import UserError

Method = Literal["greedy_search", "beam_search", "prefix_beam_search", "modified_beam_search", "attention_rescoring"]

_HEADS_OF_METHOD: dict[Method, tuple[Head, ...]] = {
    "greedy_search": ("transducer", "ctc", "attention"),
    "beam_search": ("transducer", "ctc"),
    "prefix_beam_search": ("ctc",),
    "modified_beam_search": ("transducer",),
    "attention_rescoring": ("ctc", "transducer"),  # The head whose beam is rescored.
}
_FLAG_OF_HEAD = {"transducer": "--use-transducer", "ctc": "--use-ctc", "attention": "--use-attention-decoder"}
_GROUP = "search"


@dataclass(frozen=True)
class SearchSettings:
    decoding_method: Method = option(
        "greedy_search", "beam_search is the prefix search for CTC, and the modified search for the transducer"
    )
    head: Head | None = option(None, "the head of a joint model to search (default: the first that suits)", _GROUP)
    beam_size: int = option(4, "hypotheses that a beam search keeps", _GROUP, at_least=1)
    blank_penalty: float = option(0.0, "taken off the blank's logit; raise it against deletions", _GROUP)
    lm: Path | None = option(None, "an n-gram model for a beam search: from `zipssl lm`, or ARPA", _GROUP)
    lm_scale: float = option(0.5, "weight of that model", _GROUP, at_least=0)
    lm_bonus: float = option(1.0, "added for each word or token that it scores, against deletions", _GROUP)
    hotwords_file: Path | None = option(None, "phrases for a beam search to favour, one a line", _GROUP)
    hotwords_score: float = option(1.5, "added for each token of such a phrase", _GROUP)
    attention_scale: float = option(1.0, "weight of the attention decoder in rescoring", _GROUP, at_least=0)
    chunk_size: int | None = option(
        None, "a causal model's chunk, in 20 ms frames (default: its widest; in a stream, its first)", "streaming"
    )
    left_context_frames: int | None = option(None, "frames seen before a chunk (default: its first)", "streaming")

    def __post_init__(self) -> None:
        # Flags are checked as they are parsed; these are for callers in Python.
        if self.decoding_method not in _HEADS_OF_METHOD:
            raise UserError(f"There is no method {self.decoding_method!r}.", f"Give {' or '.join(get_args(Method))}.")
        if self.beam_size < 1:
            raise UserError(f"The beam size cannot be {self.beam_size}.", "Give 1 or more.")
        if self.lm or self.hotwords_file:
            self.require_beam("--lm" if self.lm else "--hotwords-file")

    def require_beam(self, user: str) -> None:
        if self.decoding_method == "greedy_search":
            remedy = "Give --decoding-method beam_search, prefix_beam_search or modified_beam_search."
            raise UserError(f"{user} applies only to a beam search.", remedy)

    def choose_head(self, available: tuple[Head, ...]) -> Head:
        suitable = _HEADS_OF_METHOD[self.decoding_method]
        if self.head and self.head not in suitable:
            raise UserError(
                f"{self.decoding_method} does not search the {self.head} head.",
                f"Give --head {' or '.join(suitable)}, or another --decoding-method.",
            )
        wanted = (self.head,) if self.head else suitable
        found = [head for head in wanted if head in available]
        cannot_rescore = self.decoding_method == "attention_rescoring" and "attention" not in available
        if cannot_rescore or not found:
            missing = "attention" if cannot_rescore else wanted[0]
            raise UserError(
                f"This model has no {missing} head, only {' and '.join(available)}.",
                f"Leave out --decoding-method and --head, or fine-tune with {_FLAG_OF_HEAD[missing]} 1.",
            )
        return found[0]
