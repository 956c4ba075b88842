"""`python -m manifests.prepare`: a corpus in any form in, lhotse cuts for train and dev out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zipssl.command import Command
from zipssl.config import REQUIRED, option
from zipssl.messages import format_duration
from zipssl.paths import MANIFEST_DIR, SPLITS


@dataclass(frozen=True)
class PrepareSettings:
    """Read one corpus or several, in any supported format, and write cuts_train.jsonl.gz and cuts_dev.jsonl.gz."""

    source: tuple[Path, ...] = option(REQUIRED, "folders, manifests, tables or audio files", positional=True)
    dev: Path | None = option(None, "the dev set, in any of the same forms; without it, one is held out")
    manifest_dir: Path = option(MANIFEST_DIR, "where to write the cuts")
    dev_fraction: float = option(
        0.05,
        "share of the audio to hold out, and twice that of the transcripts; 2 h at most; 0 for test or noise cuts",
        at_least=0,
        at_most=0.25,
    )
    seed: int = option(0, "chooses the held-out set", at_least=0, at_most=2**63)
    max_cut_duration: float = option(
        30.0, "seconds; longer untranscribed audio is cut at pauses, and its silence dropped", at_least=1
    )
    audio_root: Path | None = option(None, "where the audio is now, if it is not found", "reading")
    encoding: str | None = option(None, "of text that is not Unicode, such as cp1252 or gbk", "reading")
    columns: tuple[str, ...] = option(
        (), "a table's columns, if they are not recognised, as in path=Datei,text=Satz", "reading"
    )
    allow_commands: bool = option(False, "run the shell commands in a manifest, and store their audio", "reading")
    import_labels: bool = option(True, "keep the k-means labels that come with the corpus", "reading")
    max_bad_fraction: float = option(
        0.05, "share of the cuts that may be skipped for missing or unreadable audio", "reading", at_least=0, at_most=1
    )
    trust_manifests: bool = option(False, "do not open audio whose length a lhotse manifest gives", "reading")
    num_workers: int = option(4, "threads that read audio", "reading", at_least=1)


def run(settings: PrepareSettings) -> dict[str, Any]:
    from manifests.preparing.steps import prepare

    return prepare(settings)


def describe_split(split: str, figures: dict[str, Any]) -> str:
    return (
        f"{split + ':':6} {figures['cuts']:,} cuts, {format_duration(figures['hours'] * 3600)}; "
        f"{figures['transcribed_cuts']:,} transcribed, {format_duration(figures['transcribed_hours'] * 3600)}"
    )


def describe(result: dict[str, Any]) -> str:
    lines = [describe_split(split, result[split]) for split in SPLITS]
    if result["held_out_by"]:
        lines[-1] += f"; held out by {result['held_out_by']}"
    if labels := result["labels"]:
        lines.append(f"Imported labels of {labels['num_classes']} classes at {labels['rate_hz']} Hz.")
    following = "ssl.pretrain" if labels else "ssl.kmeans"
    folder = result["manifest_dir"]
    flag = "" if folder == PrepareSettings.manifest_dir else f" --manifest-dir {folder}"
    return "\n".join([*lines, f"Wrote {folder}. Next: python -m {following}{flag}"])


COMMAND = Command(PrepareSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
