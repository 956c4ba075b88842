"""The flags of `finetune.train`, and those by which the other commands name its model."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from zipssl.asr.config import HeadFlags, IcefallSettings, TokenKind
from zipssl.config import option
from zipssl.errors import UserError
from zipssl.models.settings import EncoderSettings
from zipssl.train.settings import DurationSettings, FreezeSettings, MaskSettings, TrainingSettings

if TYPE_CHECKING:
    from zipssl.asr.loading import SavedModel

MAX_DROPPED_SHARE = 0.05


@dataclass(frozen=True)
class ModelSource:
    checkpoint: Path = option(
        Path("finetune.pt"),
        "a recogniser, ours or icefall's, or hf://OWNER/REPO/FILE; a bare name is also looked for in exp/finetune",
    )
    avg: int = option(1, "average it with its run's checkpoints before it, this many in all", at_least=1)
    icefall: IcefallSettings = field(default_factory=IcefallSettings)

    def load(self) -> "SavedModel":
        from zipssl.asr.loading import load_model  # it imports torch

        return load_model(self.checkpoint, self.avg, self.icefall)


@dataclass(frozen=True)
class PublishSettings:
    publish: bool = option(False, "also write safetensors, config.json, the tokenizer and a model card", "publishing")
    onnx: bool = option(True, "0 publishes without ONNX files, which also suits a pretrained encoder", "publishing")
    license: str | None = option(None, "for the model card, as the hub spells it, such as apache-2.0", "publishing")

    def __post_init__(self) -> None:
        if not self.publish and (self.license or not self.onnx):
            raise UserError("--license and --onnx 0 are for a folder that is to be published", "Give --publish 1 too")


@dataclass(frozen=True)
class TokenSettings:
    tokens: TokenKind = option("auto", "`auto` follows the amount of text and its script", "text")
    vocab_size: int | None = option(None, "at most this many subwords (default: 500)", "text", at_least=4)
    byte_fallback: bool = option(False, "spell unseen characters as bytes", "text")
    bpe_model: Path | None = option(None, "your own SentencePiece model", "text")
    lang_dir: Path | None = option(None, "a folder with your own bpe.model or tokens.txt", "text")
    text_case: Literal["lower", "upper", "keep"] | None = option(None, "(default: lower, or the tokens')", "text")
    keep_punctuation: bool = option(False, "train and score on punctuation too", "text")
    keep_markup: bool = option(False, "take <s>, [noise] and other tags as ordinary text", "text")
    language: str | None = option(None, "a code such as tr, for that language's rules of case", "text")

    def __post_init__(self) -> None:
        if self.language is not None and not re.fullmatch(r"[a-zA-Z]{2,3}([-_]\w+)*", self.language):
            raise UserError(f"--language cannot be {self.language!r}", "Give its ISO 639 code, such as tr or en")
        if self.bpe_model and self.lang_dir:
            raise UserError("--bpe-model and --lang-dir both give the tokens", "Give one of them")
        if self.own_path and self.builds_tokens:
            raise UserError(
                "--tokens, --vocab-size and --byte-fallback build new tokens, but you also give your own",
                "Drop one or the other",
            )

    @property
    def own_path(self) -> Path | None:
        return self.bpe_model or self.lang_dir

    @property
    def builds_tokens(self) -> bool:
        return bool(self.tokens != "auto" or self.vocab_size or self.byte_fallback)


@dataclass(frozen=True)
class FinetuneSettings:
    """Train a recogniser on the transcribed cuts, from a pretrained encoder or from scratch. Repeat to resume."""

    training: TrainingSettings = field(default_factory=TrainingSettings)
    heads: HeadFlags = field(default_factory=HeadFlags)
    keep_heads: bool | None = option(
        None, "go on with the heads and tokens of --init (default: 1 for icefall's, if they can spell the text)"
    )
    output_rate: Literal[25, 50] | None = option(
        None, "frames a second (default: 25 for subwords, and for characters that fit in tiny or mini; else 50)"
    )
    text: TokenSettings = field(default_factory=TokenSettings)
    freeze: FreezeSettings = field(default_factory=FreezeSettings)
    durations: DurationSettings = field(default_factory=DurationSettings)
    max_dropped_share: float = option(
        MAX_DROPPED_SHARE, "stop if more audio than this is too short for its text", "data", at_least=0, at_most=1
    )
    speed_perturb: bool = option(True, "play each cut at 0.9, 1 or 1.1 times its speed", "data")
    noise_cuts: Path | None = option(None, "lhotse cuts of noise, to mix into half of the utterances", "data")
    enable_musan: bool = option(False, "take the noise from MANIFEST_DIR/musan_cuts.jsonl.gz", "data")
    masks: MaskSettings = field(default_factory=MaskSettings)
    encoder: EncoderSettings = field(default_factory=EncoderSettings)
