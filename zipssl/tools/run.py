"""`zipssl run`: every stage in turn."""

import argparse
import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zipssl.cli import find_command
from zipssl.command import Command
from zipssl.config import REQUIRED, option, parse
from zipssl.errors import UserError
from zipssl.files import check_version, write_json
from zipssl.messages import say
from zipssl.models.settings import ModelSize
from zipssl.paths import CHECKPOINTS_NAME, labels_in
from zipssl.tools.stages import run_stage

_FORMAT_VERSION = 1
_GROUP = 'more flags for one stage, in quotes: --pretrain-flags "--num-epochs 20"'


@dataclass(frozen=True)
class RunSettings:
    """Prepare a corpus, label it, pretrain, fine-tune, score and report. Repeat the command to go on after a stop."""

    source: tuple[Path, ...] = option(REQUIRED, "the corpus; several are merged", positional=True)
    out: Path = option(REQUIRED, "the folder for everything that is made")
    dev: Path | None = option(None, "a corpus to score on (default: hold some of SOURCE out)")
    model: ModelSize | None = option(None, "(default: follows the corpus)")
    rounds: int = option(1, "of labelling and pretraining; each clusters the encoder of the one before", at_least=1)
    world_size: int | None = option(None, "ranks, one per GPU", at_least=1)
    seed: int | None = option(None, "for the labels and both trainings", at_least=0)
    prepare_flags: str = option("", "for `zipssl prepare`", _GROUP)
    kmeans_flags: str = option("", "for `zipssl kmeans`", _GROUP)
    pretrain_flags: str = option("", "for `zipssl pretrain`", _GROUP)
    finetune_flags: str = option("", "for `zipssl finetune`", _GROUP)


def run(settings: RunSettings) -> dict[str, Any]:
    out, manifests = settings.out, ["--manifest-dir", settings.out / "manifests"]
    seed = _given("--seed", settings.seed)
    training = [*manifests, *seed, *_given("--world-size", settings.world_size)]
    # A misspelt flag for the last stage should not wait for hours to be found.
    kmeans_flags, finetune_flags = _split(settings.kmeans_flags), _split(settings.finetune_flags)
    pretrain_flags = [*_given("--model", settings.model), *_split(settings.pretrain_flags)]
    _check(_for_round(kmeans_flags, None) if settings.rounds > 1 else kmeans_flags, "kmeans")
    _check(_for_round(kmeans_flags, "pretrain.pt"), "kmeans")
    _check(pretrain_flags, "pretrain")
    _check(finetune_flags, "finetune")

    corpus = _prepare(settings)
    say(find_command("prepare").describe(corpus))
    result: dict[str, Any] = {}
    encoder = None
    for number in range(1, settings.rounds + 1):
        suffix = f"-{number}" if encoder else ""
        labels = ["--label-dir", out / f"labels{suffix}" if encoder else labels_in(out / "manifests")]
        if encoder or not corpus["labels"]:
            say(
                find_command("kmeans").describe(
                    run_stage("kmeans", [*manifests, *labels, *seed, *_for_round(kmeans_flags, encoder)])
                )
            )
        folder = ["--exp-dir", out / f"pretrain{suffix}", *_given("--init", encoder)]
        result["pretrain"] = run_stage("pretrain", [*training, *labels, *folder, *pretrain_flags])
        say(find_command("pretrain").describe(result["pretrain"]))
        encoder = result["pretrain"]["checkpoint"]

    if corpus["train"]["transcribed_cuts"]:
        folder = ["--exp-dir", out / ("finetune" if settings.rounds == 1 else f"finetune-{settings.rounds}")]
        result["finetune"] = run_stage("finetune", [*training, *folder, "--init", encoder, *finetune_flags])
        say(find_command("finetune").describe(result["finetune"]))
        if corpus["dev"]["transcribed_cuts"]:
            scores = run_stage("decode", [*manifests, "--checkpoint", result["finetune"]["checkpoint"]])
            say(find_command("decode").describe(scores))
            result |= {"wer": scores["wer"], "cer": scores["cer"]}
    run_stage("report", [out, "--out", out / "report.html"])
    return result | {
        "checkpoint": result.get("finetune", result["pretrain"])["checkpoint"],
        "report": out / "report.html",
    }


def _prepare(settings: RunSettings) -> dict[str, Any]:
    """Once training has begun the cuts stay as they are: a file lost since is skipped, and does not strand the run."""
    record_path, manifest_dir = settings.out / "run.json", settings.out / "manifests"
    sources = [
        *(str(path.resolve()) for path in settings.source),
        *_given("--dev", settings.dev and settings.dev.resolve()),
    ]
    words = [*sources, *_split(settings.prepare_flags)]
    if record_path.exists() and manifest_dir.exists() and (settings.out / "pretrain" / CHECKPOINTS_NAME).exists():
        record = json.loads(record_path.read_bytes())
        check_version(record.get("format_version"), _FORMAT_VERSION, record_path)
        if record["prepare"] == words:
            say(
                f"keeping the cuts in {manifest_dir}, on which training began; for a changed corpus, give another --out"
            )
            return dict(record["corpus"])
    corpus = run_stage("prepare", [*words, "--manifest-dir", manifest_dir])
    write_json(record_path, {"format_version": _FORMAT_VERSION, "prepare": words, "corpus": corpus})
    return corpus


def describe(result: dict[str, Any]) -> str:
    lines = [f"report: {result['report']}"]
    if "finetune" not in result:
        return "\n".join([*lines, f"encoder: {result['checkpoint']}; a recogniser needs some transcripts"])
    lines += [
        f"to use it: zipssl transcribe --checkpoint {shlex.quote(result['checkpoint'])} AUDIO",
        f"to ship it: zipssl export --checkpoint {shlex.quote(result['checkpoint'])} --out DIR",
    ]
    if "wer" in result:
        lines += [f"CER {result['cer']:.1f}%", f"WER {result['wer']:.1f}%"]
    return "\n".join(lines)


def _given(name: str, value: object) -> list[str]:
    return [] if value is None else [name, str(value)]


def _for_round(kmeans_flags: list[str], encoder: str | None) -> list[str]:
    """The first round's features or teacher are the user's; a later round's teacher is the encoder before it."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("--features", "--teacher", "--layer"):
        parser.add_argument(name)
    source, others = parser.parse_known_args(kmeans_flags)
    if encoder is None:
        return kmeans_flags if source.teacher else [*others, *_given("--features", source.features)]
    return [*others, "--teacher", encoder, *_given("--layer", None if source.teacher else source.layer)]


def _split(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise UserError(f"cannot read the flags {flags!r}: {error}", "Check their quotes") from None


def _check(words: list[str], name: str) -> None:
    command = find_command(name)
    parse(command.settings_class, words, f"zipssl {name}", command.ignored_flags)


COMMAND = Command(RunSettings, run, describe)
