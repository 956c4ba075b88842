"""The corpus of the experiments, as tables for `zipssl prepare`."""

import csv
from collections.abc import Container, Iterable
from pathlib import Path

from zipssl.stages import run_stage

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEST_TAKES, TUNING_TAKES, LABELLED_TAKES = range(5), range(45, 50), (5, 6)

Row = tuple[Path, str, str]  # audio, speaker, text


def digits(fsdd: Path, folder: Path, tuning: bool) -> Path:
    """Free Spoken Digits. For tuning, the last takes stand in for the test set, and are not trained on."""

    def rows(takes: Container[int], transcribed: Container[int]) -> Iterable[Row]:
        for path in sorted(fsdd.glob("*.wav")):
            digit, speaker, take = path.stem.split("_")
            if int(take) in takes:
                yield path, speaker, DIGITS[int(digit)] * (int(take) in transcribed)

    scored = TUNING_TAKES if tuning else TEST_TAKES
    return _prepare(folder, rows(range(5, 45 if tuning else 50), LABELLED_TAKES), rows(scored, scored))


def _prepare(folder: Path, train: Iterable[Row], dev: Iterable[Row]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in {"train": train, "dev": dev}.items():
        with open(folder / f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("path", "speaker", "text"), *((p.resolve(), s, t) for p, s, t in rows)])
    run_stage("prepare", [folder / "train.csv", "--dev", folder / "dev.csv", "--manifest-dir", folder])
    return folder
