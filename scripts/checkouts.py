"""Running the commands of any commit, on a corpus that does not depend on that commit's code."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from zipssl.errors import UserError

ROOT = Path(__file__).resolve().parents[1]
_PITCH_HZ = {"do": 400, "re": 900, "mi": 1700}
_RATE_HZ = 16000
_NOTE_S, _GAP_S = 0.2, 0.1


@dataclass(frozen=True)
class Checkout:
    name: str
    folder: Path

    def python(self, *words: object, cwd: Path) -> str:
        """The standard output of this environment's Python, with the checkout first on its path and one thread."""
        arguments = [str(word) for word in words]
        environment = os.environ | {"PYTHONPATH": str(self.folder), "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, "-P", *arguments], cwd=cwd, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise UserError(f"`python {' '.join(arguments)}` failed in {self.name}:\n{done.stderr}", "")
        return done.stdout

    def zipssl(self, *words: object, cwd: Path) -> str:
        return self.python("-m", "zipssl", *words, cwd=cwd)


@contextmanager
def checked_out(commit: str | None) -> Iterator[Checkout]:
    """The commit's files in a temporary folder, or the working tree for None."""
    if commit is None:
        yield Checkout("the working tree", ROOT)
        return
    archive = subprocess.run(["git", "archive", "--end-of-options", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise UserError(f"git cannot check out {commit!r}", "Give a commit, branch or tag of this repository")
    with tempfile.TemporaryDirectory(prefix="zipssl-checkout-") as folder:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        yield Checkout(commit, Path(folder))


def write_tones(folder: Path, num_train: int, num_dev: int, max_words: int) -> None:
    """Transcribed clips in `train/` and `dev/`, in which each word is a tone, and their times in `phones.ctm`."""
    rng, phones = np.random.default_rng(0), []
    time_s, gap = np.arange(round(_NOTE_S * _RATE_HZ)) / _RATE_HZ, np.zeros(round(_GAP_S * _RATE_HZ))
    for split, count in {"train": num_train, "dev": num_dev}.items():
        (folder / split).mkdir(parents=True)
        for index in range(count):
            path, parts = folder / split / f"{split}{index:02}.flac", [gap]
            words = rng.choice(list(_PITCH_HZ), rng.integers(2, max_words + 1))
            for place, word in enumerate(words):
                parts += [0.2 * np.sin(2 * np.pi * _PITCH_HZ[word] * time_s), gap]
                phones.append(f"{path.stem} 1 {_GAP_S + place * (_NOTE_S + _GAP_S):.2f} {_NOTE_S} {word}\n")
            samples = np.concatenate(parts)
            # Eight bits keep the files small enough to commit.
            soundfile.write(path, samples + rng.normal(0, 0.004, len(samples)), _RATE_HZ, "PCM_S8")
            path.with_suffix(".txt").write_text(" ".join(words))
    (folder / "phones.ctm").write_text("".join(phones))
