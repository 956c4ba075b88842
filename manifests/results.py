"""What the two commands report, which is also their `--json` output."""

from pathlib import Path
from typing import NotRequired, TypedDict

from zipssl.messages import format_count, format_duration


class SplitSize(TypedDict):
    cuts: int
    hours: float
    transcribed_cuts: int
    transcribed_hours: float
    sound_cuts: NotRequired[int]  # from `check`: the cuts without a fault
    duration_s: NotRequired[dict[str, float]]  # from `check`: the mean and quantiles


class LedgerCounts(TypedDict):
    found: int  # the sum of the rest
    train: int
    dev: int
    test: int
    left_out: dict[str, int]  # by reason


class LedgerResult(TypedDict):
    audio_files: LedgerCounts
    transcripts: LedgerCounts
    num_unread_files: int
    unread_files: list[str]  # the first 100 for each reason


class PrepareResult(TypedDict):
    manifest_dir: NotRequired[Path]
    sources: list[dict[str, Path | str | int]]
    skipped: int
    duplicates: int
    held_out_by: str | None
    train: SplitSize
    dev: SplitSize
    test: SplitSize  # all the test sets together
    test_sets: dict[str, SplitSize]
    ledger: LedgerResult
    labels: dict[str, int] | None


class CheckResult(TypedDict):
    num_faults: int
    counts: dict[str, int]
    faults: list[dict[str, str | int | None]]
    splits: dict[str, SplitSize]
    clean_dir: Path | None


def empty_split() -> SplitSize:
    return SplitSize(cuts=0, hours=0.0, transcribed_cuts=0, transcribed_hours=0.0)


def count_cut(size: SplitSize, duration_s: float, has_text: bool) -> None:
    size["cuts"] += 1
    size["hours"] += duration_s / 3600
    size["transcribed_cuts"] += has_text
    size["transcribed_hours"] += has_text * duration_s / 3600


def describe_split(split: str, size: SplitSize) -> str:
    return (
        f"{split + ':':6} {format_count(size['cuts'], 'cut')}, {format_duration(size['hours'] * 3600)}; "
        f"{size['transcribed_cuts']:,} transcribed, {format_duration(size['transcribed_hours'] * 3600)}"
    )
