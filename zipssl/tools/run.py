"""`zipssl run`: every stage in turn."""

import argparse
import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from zipssl.cli import find_command
from zipssl.command import Command
from zipssl.config import REQUIRED, option, parse
from zipssl.errors import UserError
from zipssl.files import check_version, write_json
from zipssl.messages import say
from zipssl.models.settings import ModelSize
from zipssl.paths import CHECKPOINTS_NAME, labels_in, split_named_source
from zipssl.tools.stages import StageResult, run_stage

_FORMAT_VERSION = 1
_GROUP = 'more flags for one stage, in quotes: --pretrain-flags "--num-epochs 20"'


@dataclass(frozen=True)
class PipelineSettings:
    """Prepare a corpus, label it, pretrain, fine-tune, score and report. Repeat the command to go on after a stop."""

    source: tuple[Path, ...] = option(REQUIRED, "the corpus; several are merged", positional=True)
    out: Path = option(REQUIRED, "the folder for everything that is made")
    dev: tuple[Path, ...] = option((), "a dev source; may be repeated. By default some is held out", repeatable=True)
    test: tuple[str, ...] = option((), "[NAME=]SOURCE, a test set to score by name; may be repeated", repeatable=True)
    recipe: str | None = option(None, "read the sources with this lhotse recipe, such as aishell")
    language: str | None = option(None, "a code such as tr, for that language's rules of case")
    model: ModelSize | None = option(None, "the encoder's size (default: chosen by the size of the corpus)")
    rounds: int = option(1, "rounds of labelling and pretraining; each clusters the previous encoder", at_least=1)
    world_size: int | None = option(None, "ranks, one per GPU", at_least=1)
    seed: int | None = option(None, "for the labels and both trainings", at_least=0)
    prepare_flags: str = option("", "for `zipssl prepare`", _GROUP)
    kmeans_flags: str = option("", "for `zipssl kmeans`", _GROUP)
    pretrain_flags: str = option("", "for `zipssl pretrain`", _GROUP)
    finetune_flags: str = option("", "for `zipssl finetune`", _GROUP)


def run_pipeline(settings: PipelineSettings) -> StageResult:
    out, manifest_dir = settings.out, settings.out / "manifests"
    common = ["--manifest-dir", manifest_dir, *_optional("--seed", settings.seed)]
    training = [*common, *_optional("--world-size", settings.world_size)]
    kmeans_flags = _split(settings.kmeans_flags)
    finetune_flags = [*_optional("--language", settings.language), *_split(settings.finetune_flags)]
    pretrain_flags = [*_optional("--model", settings.model), *_split(settings.pretrain_flags)]
    # Check every stage's flags now, rather than hours into the run.
    _check_flags("kmeans", _round_flags(kmeans_flags, None) if settings.rounds > 1 else kmeans_flags)
    _check_flags("kmeans", _round_flags(kmeans_flags, "pretrain.pt"))
    _check_flags("pretrain", pretrain_flags)
    _check_flags("finetune", finetune_flags)

    corpus = _prepare(settings)
    say(find_command("prepare").describe(corpus))
    result: StageResult = {"report": out / "report.html"}
    encoder = None
    for number in range(1, settings.rounds + 1):
        suffix = f"-{number}" if encoder else ""
        labels = ["--label-dir", out / f"labels{suffix}" if encoder else labels_in(manifest_dir)]
        if encoder or not corpus["labels"]:
            _run_and_print("kmeans", *common, *labels, *_round_flags(kmeans_flags, encoder))
        paths = [*labels, "--exp-dir", out / f"pretrain{suffix}", *_optional("--init", encoder)]
        result["pretrain"] = _run_and_print("pretrain", *training, *paths, *pretrain_flags)
        result["checkpoint"] = encoder = result["pretrain"]["checkpoint"]

    if corpus["train"]["transcribed_cuts"]:
        paths = ["--exp-dir", out / f"finetune{suffix}", "--init", encoder]
        result["finetune"] = _run_and_print("finetune", *training, *paths, *finetune_flags)
        result["checkpoint"] = result["finetune"]["checkpoint"]
        if any(corpus[split]["transcribed_cuts"] for split in ("dev", "test") if split in corpus):
            scores = _run_and_print("decode", "--manifest-dir", manifest_dir, "--checkpoint", result["checkpoint"])
            rates = {name: {"wer": each["wer"], "cer": each["cer"]} for name, each in scores["sets"].items()}
            result |= {"wer": scores["wer"], "cer": scores["cer"], "sets": rates}
    run_stage("report", [out, "--out", result["report"]])
    return result


def describe_pipeline(result: StageResult) -> str:
    lines = [f"report: {result['report']}"]
    if "finetune" not in result:
        return "\n".join([*lines, f"encoder: {result['checkpoint']}; a recogniser needs some transcripts"])
    lines += [
        f"to use it: zipssl transcribe --checkpoint {shlex.quote(result['checkpoint'])} AUDIO",
        f"to ship it: zipssl export --checkpoint {shlex.quote(result['checkpoint'])} --out DIR",
    ]
    sets = result.get("sets", {})
    if list(sets) == ["dev"]:
        lines += [f"CER {result['cer']:.1f}%", f"WER {result['wer']:.1f}%"]
    else:
        lines += [f"{name}: CER {rates['cer']:.1f}%, WER {rates['wer']:.1f}%" for name, rates in sets.items()]
    return "\n".join(lines)


def _prepare(settings: PipelineSettings) -> StageResult:
    """The cuts are kept once training has begun. Made again without a lost file, they would prevent a resume."""
    record_path, manifest_dir = settings.out / "run.json", settings.out / "manifests"
    words = [str(path.resolve()) for path in settings.source]
    words += [word for path in settings.dev for word in ("--dev", str(path.resolve()))]
    words += [word for source in settings.test for word in ("--test", _absolute_test_source(source))]
    words += [*_optional("--recipe", settings.recipe), *_split(settings.prepare_flags)]
    if record_path.exists() and manifest_dir.exists() and (settings.out / "pretrain" / CHECKPOINTS_NAME).exists():
        record = json.loads(record_path.read_bytes())
        check_version(record.get("format_version"), _FORMAT_VERSION, record_path)
        if record["prepare"] == words:
            say(f"keeping the cuts in {manifest_dir}, as training has begun; for a changed corpus, give another --out")
            return dict(record["corpus"])
    corpus = run_stage("prepare", [*words, "--manifest-dir", manifest_dir])
    write_json(record_path, {"format_version": _FORMAT_VERSION, "prepare": words, "corpus": corpus})
    return corpus


def _absolute_test_source(word: str) -> str:
    """So that a repeat from another folder is known as the same."""
    name, source = split_named_source(word)
    path = str(Path(source).expanduser().resolve()) if source else ""
    return path if name is None else f"{name}={path}"


def _run_and_print(command: str, *words: object) -> StageResult:
    result = run_stage(command, words)
    say(find_command(command).describe(result))
    return result


def _optional(name: str, value: object) -> list[str]:
    return [] if value is None else [name, str(value)]


def _round_flags(kmeans_flags: list[str], encoder: str | None) -> list[str]:
    """The first round clusters what the user chose. Later ones cluster `encoder`, from the round before."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("--features", "--teacher", "--layer"):
        parser.add_argument(name)
    source, others = parser.parse_known_args(kmeans_flags)
    if encoder is None:
        return kmeans_flags if source.teacher else [*others, *_optional("--features", source.features)]
    return [*others, "--teacher", encoder, *_optional("--layer", None if source.teacher else source.layer)]


def _split(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise UserError(f"cannot read the flags {flags!r}: {error}", "Check their quotes") from None


def _check_flags(name: str, words: list[str]) -> None:
    command = find_command(name)
    parse(command.settings_class, words, f"zipssl {name}", command.ignored_flags)


COMMAND = Command(PipelineSettings, run_pipeline, describe_pipeline)
