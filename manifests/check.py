"""`python -m manifests.check`: every fault of a manifest dir, its duration statistics, and a clean copy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manifests.prepare import describe_split
from zipssl.command import Command
from zipssl.config import option
from zipssl.paths import MANIFEST_DIR


@dataclass(frozen=True)
class CheckSettings:
    """List every fault in the cuts, their audio and their labels. The exit status is 1 if any is left."""

    manifest_dir: Path = option(MANIFEST_DIR, "holds cuts_train.jsonl.gz and cuts_dev.jsonl.gz")
    cuts: Path | None = option(None, "check this lhotse cuts file instead")
    label_dir: Path | None = option(None, "labels to check too (default: MANIFEST_DIR/labels, if it exists)")
    clean_dir: Path | None = option(None, "write the cuts that have no fault into this folder", aliases=["--out"])
    read_audio: bool = option(True, "decode every cut, to find NaN, silence and damage; 0 reads only headers")
    max_listed: int = option(1000, "faults of each kind that are listed; all are counted", at_least=0)
    num_workers: int = option(4, "threads that read audio", at_least=1)


def run(settings: CheckSettings) -> dict[str, Any]:
    from manifests.checking.steps import check

    return check(settings)


def describe(result: dict[str, Any]) -> str:
    lines = [f"{fault['place']}: {fault['kind']}: {fault['message']}" for fault in result["faults"]]
    for split, figures in result["splits"].items():
        lines.append(describe_split(split, figures))
        if figures["duration_s"]:
            lines.append("  duration (s): " + ", ".join(f"{name} {s:.2f}" for name, s in figures["duration_s"].items()))
    counts = ", ".join(f"{kind} {count:,}" for kind, count in result["counts"].items())
    lines.append(f"Faults: {counts}." if counts else "No faults.")
    if result["clean_dir"]:
        kept = sum(figures["sound_cuts"] for figures in result["splits"].values())
        lines.append(f"Wrote the {kept:,} cuts without a fault to {result['clean_dir']}.")
    elif counts:
        lines.append("To write a copy without them, add --clean-dir DIR.")
    return "\n".join(lines)


def has_failed(result: dict[str, Any]) -> bool:
    return bool(result["num_faults"]) and not result["clean_dir"]


COMMAND = Command(CheckSettings, run, describe, has_failed=has_failed)

if __name__ == "__main__":
    COMMAND.main()
