"""The corpora of the experiments, as tables for `zipssl prepare`."""

import csv
from collections.abc import Container, Iterable
from pathlib import Path

from zipssl.tools.stages import run_stage

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEST_TAKES, TUNING_TAKES, LABELLED_TAKES = range(5), range(45, 50), (5, 6)
TUNING_SPEAKERS = 3  # of the 28 in Mini LibriSpeech's training set

Row = tuple[Path, str, str]  # audio, speaker, text


def digits(fsdd: Path, folder: Path, tuning: bool) -> Path:
    """Free Spoken Digits. For tuning, the last takes stand in for the test set, and are not trained on."""

    def rows(takes: Container[int], transcribed: Container[int]) -> Iterable[Row]:
        for path in sorted(fsdd.glob("*.wav")):
            digit, speaker, take = path.stem.split("_")
            if int(take) in takes:
                yield path, speaker, DIGITS[int(digit)] * (int(take) in transcribed)

    scored = TUNING_TAKES if tuning else TEST_TAKES
    return prepare_rows(folder, rows(range(5, 45 if tuning else 50), LABELLED_TAKES), rows(scored, scored))


def read_speech(librispeech: Path, folder: Path, every: int, tuning: bool, audio_every: int = 1) -> Path:
    """Mini LibriSpeech, with one transcript in `every`. For tuning, a few training speakers stand in for dev."""
    train, scored = utterances(librispeech / "train"), utterances(librispeech / "dev")
    held_out = tuning_speakers(train) if tuning else []
    if tuning:
        scored = [row for row in train if row[1] in held_out][::2]
    kept = [(path, speaker, text * (index % every == 0)) for index, (path, speaker, text) in enumerate(train)]
    return prepare_rows(folder, [row for row in kept[::audio_every] if row[1] not in held_out], scored)


def tuning_speakers(train: Iterable[Row]) -> list[str]:
    return sorted({speaker for _, speaker, _ in train})[4::9][:TUNING_SPEAKERS]


def utterances(folder: Path) -> list[Row]:
    audio = {path.stem: path for path in folder.rglob("*") if path.suffix in (".opus", ".flac", ".ogg")}
    lines = sorted(line.split(" ", 1) for path in folder.rglob("*.trans.txt") for line in path.read_text().splitlines())
    return [(audio[name], name.split("-")[0], text) for name, text in lines]


def prepare_rows(folder: Path, train: Iterable[Row], dev: Iterable[Row]) -> Path:
    if (folder / "prepared.json").exists():
        return folder
    tables = write_table(folder / "train.csv", train), "--dev", write_table(folder / "dev.csv", dev)
    run_stage("prepare", [*tables, "--manifest-dir", folder])
    return folder


def write_table(path: Path, rows: Iterable[Row]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("path", "speaker", "text"), *((p.resolve(), s, t) for p, s, t in rows)])
    return path
