"""A run's folder: who owns it, and which checkpoints it keeps."""

import fcntl
import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zipcore.checkpoint import load_checkpoint
from zipcore.errors import LaterFormatError, UserError
from zipcore.files import PARTIAL_SUFFIX
from zipcore.places import CHECKPOINTS_NAME, LOCK_NAME


@dataclass(frozen=True)
class RunFolder:
    path: Path
    stage: str

    @staticmethod
    def holding(checkpoint: Path, stage: str) -> "RunFolder":
        folder = checkpoint.resolve().parent
        return RunFolder(folder.parent if folder.name == CHECKPOINTS_NAME else folder, stage)

    @property
    def final_path(self) -> Path:
        return self.path / f"{self.stage}.pt"

    @property
    def best_path(self) -> Path:
        return self.path / "best-valid.pt"

    @property
    def skipped_path(self) -> Path:
        return self.path / "skipped-cuts.tsv"

    @property
    def diverged_path(self) -> Path:
        """Left by a run that gave up: it names the last good update, for the next to go on from."""
        return self.path / "diverged.json"

    def checkpoint_path(self, update: int) -> Path:
        return self.path / CHECKPOINTS_NAME / f"update-{update:09d}.pt"

    def saved_updates(self) -> list[int]:
        numbers = (path.stem.removeprefix("update-") for path in self.path.glob(f"{CHECKPOINTS_NAME}/update-*.pt"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def resumable_updates(self) -> list[int]:
        saved = self.saved_updates()
        if not self.diverged_path.exists():
            return saved
        last_good_update = json.loads(self.diverged_path.read_bytes())["last_good_update"]
        return [update for update in saved if update <= last_good_update] or saved

    @contextmanager
    def owned(self) -> Iterator[None]:
        """The kernel frees the lock when its process ends, however it ends; forked children do not hold it."""
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / LOCK_NAME, "a+") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                lock.seek(0)
                raise UserError(
                    f"another run ({lock.read().strip()}) is using {self.path}", "Stop it, or give another --exp-dir"
                ) from None
            lock.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", file=lock, flush=True)
            for pattern in (f".*{PARTIAL_SUFFIX}", f"{CHECKPOINTS_NAME}/.*{PARTIAL_SUFFIX}"):
                for leftover in self.path.glob(pattern):
                    leftover.unlink()
            yield

    def newest_whole(self, updates: Sequence[int], notes: list[str]) -> dict[str, Any] | None:
        """The last of these checkpoints that opens. Each one passed over gets a line in `notes`."""
        failure = None
        for update in sorted(updates, reverse=True):
            try:
                return load_checkpoint(self.checkpoint_path(update))
            except LaterFormatError:
                raise
            except UserError as error:
                failure = error
                notes.append(f"warning: {error.cause}; trying the checkpoint before it")
        if failure:
            raise UserError(
                f"no checkpoint in {self.path} is whole ({failure.cause})",
                "Restore one from a copy, or give another --exp-dir",
            )
        return None

    def prune(self, landmarks: Sequence[int], keep_last: int, last_good_update: int) -> None:
        saved = self.saved_updates()
        kept = {*saved[-2:], *thinned(landmarks, keep_last)}
        kept.update([update for update in landmarks if update <= last_good_update][-1:])
        for update in set(saved) - kept:
            self.checkpoint_path(update).unlink(missing_ok=True)

    def discard_after(self, update: int) -> None:
        for later in self.saved_updates():
            if later > update:
                self.checkpoint_path(later).unlink()


def thinned(landmarks: Sequence[int], keep_last: int) -> list[int]:
    """The last few, the first, and between them a series whose gaps double with age."""
    ages = range(len(landmarks), 0, -1)
    return [
        update
        for index, (update, age) in enumerate(zip(landmarks, ages, strict=True))
        if age <= keep_last or index % (1 << (age.bit_length() - 1)) == 0
    ]
