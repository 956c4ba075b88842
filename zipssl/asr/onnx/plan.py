"""Which of a model's heads sherpa-onnx can run, and from which files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from zipssl.asr.config import Head
from zipssl.asr.text import WORD_START
from zipssl.errors import UserError
from zipssl.models.chunking import Chunking

if TYPE_CHECKING:  # it imports torch, which `--help` must not
    from zipssl.models.config import EncoderConfig

Precision = Literal["fp32", "int8"]
SUFFIXES: dict[Precision, str] = {"fp32": ".onnx", "int8": ".int8.onnx"}
TOKENS_FILE, VOCAB_FILE = "tokens.txt", "bpe.vocab"


@dataclass(frozen=True)
class Bundle:
    """The graphs of one head. `loader` is the method of sherpa-onnx's recogniser that takes them."""

    head: Head
    loader: str
    graphs: tuple[str, ...]  # The stems of the files, which are also the loader's argument names.
    assumed_rate_hz: int | None = None  # The output rate in sherpa-onnx's timestamps, if it ignores the model's own.
    chunking: Chunking | None = None  # The one setting of a streaming bundle, for OnlineRecognizer.

    @property
    def recognizer(self) -> str:
        return "OnlineRecognizer" if self.chunking else "OfflineRecognizer"

    def files(self, precision: Precision) -> dict[str, str]:
        return {graph: graph + SUFFIXES[precision] for graph in self.graphs}


CTC = Bundle("ctc", "from_zipformer_ctc", ("model",))
WAVEFORM_CTC = Bundle("ctc", "from_omnilingual_asr_ctc", ("model",), 50)
STREAMING_CTC = Bundle("ctc", "from_zipformer2_ctc", ("model",), 25)
TRANSDUCER = Bundle("transducer", "from_transducer", ("encoder", "decoder", "joiner"), 25)


def plan_export(
    config: "EncoderConfig", heads: Sequence[Head], chunking: Chunking | None = None
) -> tuple[list[Bundle], list[str]]:
    """The bundles to write, and what the user should know about them and about the heads left out.

    With a chunking they stream.
    """
    obstacles = {head: reason for head in heads if (reason := _obstacle(config, head, chunking is not None))}
    if len(obstacles) == len(heads):
        raise UserError(
            f"sherpa-onnx cannot run this model: {'; '.join(obstacles.values())}.",
            "Fine-tune a CTC or transducer head on an encoder with --frontend fbank, the default, "
            "or deploy this one with zipssl.load_recognizer.",
        )
    ctc = STREAMING_CTC if chunking else CTC if config.input_spec.takes_fbank else WAVEFORM_CTC
    bundles = [
        replace(TRANSDUCER if head == "transducer" else ctc, chunking=chunking)
        for head in heads
        if head not in obstacles
    ]
    notes = [f"The {head} head is left out: {reason}." for head, reason in obstacles.items()]
    rate_hz = round(1 / config.output_frame_s)
    notes += [
        f"sherpa-onnx assumes that the {bundle.head} head runs at {assumed} Hz, and it runs at {rate_hz}. Its text is "
        f"right; multiply its timestamps by {assumed / rate_hz:g}, or fine-tune with --output-rate {assumed}."
        for bundle in bundles
        if (assumed := bundle.assumed_rate_hz) and assumed != rate_hz
    ]
    return bundles, notes


def _obstacle(config: "EncoderConfig", head: Head, is_streaming: bool) -> str | None:
    if head == "attention":
        return "sherpa-onnx has no search for an attention decoder of this kind"
    if config.input_spec.takes_fbank:
        return None
    if is_streaming:
        return "sherpa-onnx feeds a streaming model filterbanks, and this encoder takes waveforms"
    if head == "transducer":
        return "sherpa-onnx feeds a transducer filterbanks, and this encoder takes waveforms"
    if not config.do_normalize:
        return "sherpa-onnx standardises every waveform, and this encoder was trained with do_normalize off"
    return None


def token_table(symbols: Sequence[str]) -> str:
    """The text of tokens.txt."""
    # If 0xC6 is a table's largest byte, sherpa-onnx reads it as byte-level BPE. An unused symbol prevents that.
    is_mistaken = max(b"".join(symbol.lstrip(WORD_START).encode() for symbol in symbols)) == 0xC6
    return "".join(f"{symbol} {index}\n" for index, symbol in enumerate([*symbols, *["\ufffd"] * is_mistaken]))
