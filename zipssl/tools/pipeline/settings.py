"""The flags of `zipssl run`, and the flags that they give each stage."""

import argparse
import shlex
from dataclasses import dataclass
from pathlib import Path

from zipssl.config import REQUIRED, option
from zipssl.errors import UserError
from zipssl.models.settings import ModelSize

_GROUP = 'more flags for one stage, in quotes: --pretrain-flags "--num-epochs 20"'
_MORE = "more from untranscribed audio and from text"


@dataclass(frozen=True)
class PipelineSettings:
    """Prepare a corpus, label it, pretrain, fine-tune, self-train, score and report. Repeat to go on after a stop."""

    source: tuple[Path, ...] = option(REQUIRED, "the corpus; several are merged", positional=True)
    out: Path = option(REQUIRED, "the folder for everything that is made")
    dev: tuple[Path, ...] = option((), "a dev source; may be repeated. By default some is held out", repeatable=True)
    test: tuple[str, ...] = option((), "[NAME=]SOURCE, a test set to score by name; may be repeated", repeatable=True)
    recipe: str | None = option(None, "read the sources with this lhotse recipe, such as aishell")
    language: str | None = option(None, "a code such as tr, for that language's rules of case, and for Whisper")
    model: ModelSize | None = option(None, "the encoder's size (default: chosen by the size of the corpus)")
    rounds: int | None = option(
        None,
        "rounds of labelling and pretraining; each clusters the previous encoder, fine-tuned if it can be. "
        "0 trains from scratch (default: 2 if some audio is transcribed but most is not, else 1)",
        at_least=0,
    )
    world_size: int | None = option(None, "ranks, one per GPU", at_least=1)
    seed: int | None = option(None, "for the labels and every training", at_least=0)
    self_training_rounds: int | None = option(
        None, "at most this many (default: 3 if most audio is untranscribed, and 0 with --teacher)", _MORE, at_least=0
    )
    teacher: str | None = option(
        None, "first transcribe the untranscribed audio with this, such as openai/whisper-small", _MORE
    )
    lm_text: tuple[Path, ...] = option(
        (), "text for a language model, to score with; may be repeated", _MORE, repeatable=True
    )
    lm: Path | None = option(None, "a finished language model instead: from `zipssl lm`, or ARPA", _MORE)
    prepare_flags: str = option("", "for `zipssl prepare`", _GROUP)
    kmeans_flags: str = option("", "for `zipssl kmeans`", _GROUP)
    pretrain_flags: str = option("", "for `zipssl pretrain`", _GROUP)
    finetune_flags: str = option("", "for every `zipssl finetune`", _GROUP)
    student_flags: str = option("", "and then for those that train on model-labelled cuts", _GROUP)
    pseudolabel_flags: str = option("", "for `zipssl pseudolabel`", _GROUP)
    lm_flags: str = option("", "for `zipssl lm`", _GROUP)
    search_flags: str = option("", "the search with which this run's models are scored", _GROUP)

    def __post_init__(self) -> None:
        if self.lm and self.lm_text:
            raise UserError("--lm and --lm-text both give the language model", "Give one of them")
        if self.lm_flags and not self.lm_text:
            raise UserError("--lm-flags is for building a language model", "Give --lm-text too")

    @property
    def manifest_dir(self) -> Path:
        return self.out / "manifests"

    @property
    def common_words(self) -> list[str]:
        return ["--manifest-dir", str(self.manifest_dir), *optional("--seed", self.seed)]

    @property
    def training_words(self) -> list[str]:
        return [*self.common_words, *optional("--world-size", self.world_size)]

    @property
    def pretrain_words(self) -> list[str]:
        return [*optional("--model", self.model), *split(self.pretrain_flags)]

    @property
    def finetune_words(self) -> list[str]:
        size = optional("--model", self.model) if self.rounds == 0 else []
        return [*size, *optional("--language", self.language), *split(self.finetune_flags)]

    @property
    def student_words(self) -> list[str]:
        return [*self.finetune_words, *split(self.student_flags)]

    def search_words(self, lm: object, beam_size: int | None = None) -> list[str]:
        beam = ["--decoding-method", "beam_search", "--lm", str(lm)] if lm else []
        return [*beam, *optional("--beam-size", beam_size), *split(self.search_flags)]

    def kmeans_words(self, encoder: str | None) -> list[str]:
        """The first round clusters what the user chose. Later ones cluster `encoder`, from the round before."""
        words = split(self.kmeans_flags)
        source, others = take_flags(words, "--features", "--teacher", "--layer")
        if encoder is None:
            return words if source.teacher else [*others, *optional("--features", source.features)]
        return [*others, "--teacher", encoder, *optional("--layer", None if source.teacher else source.layer)]


def take_flags(words: list[str], *names: str) -> tuple[argparse.Namespace, list[str]]:
    """The values of these flags, and the other words."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for name in names:
        parser.add_argument(*dict.fromkeys([name, f"--{name[2:].replace('-', '_')}"]))
    return parser.parse_known_args(words)


def round_suffix(number: int) -> str:
    """Of the folders of a round of pretraining, and of what is trained from it."""
    return "" if number == 1 else f"-{number}"


def optional(name: str, value: object) -> list[str]:
    return [] if value is None else [name, str(value)]


def split(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise UserError(f"cannot read the flags {flags!r}: {error}", "Check their quotes") from None
