"""A run's folder, and writing, finding and pruning its checkpoints."""

import fcntl
import json
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar, cast

from torch import Tensor

from zipssl.checkpoint import Checkpoint, ResumeState, RunIdentity, load_checkpoint, save_checkpoint
from zipssl.errors import LaterFormatError, UserError
from zipssl.files import PARTIAL_SUFFIX
from zipssl.paths import CHECKPOINTS_NAME, LOCK_NAME
from zipssl.train.distributed import RankGroup
from zipssl.train.state import TrainState

T = TypeVar("T")


@dataclass(frozen=True)
class ExpDir:
    path: Path
    stage: str

    @staticmethod
    def containing(checkpoint: Path, stage: str) -> "ExpDir":
        folder = checkpoint.resolve().parent
        return ExpDir(folder.parent if folder.name == CHECKPOINTS_NAME else folder, stage)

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
        """Written by a run that diverged and stopped. It names the last good update, where a resume starts."""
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
    def locked(self) -> Iterator[None]:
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

    def load_latest(self, updates: Sequence[int], notes: list[str]) -> Checkpoint | None:
        """The last of these checkpoints that opens. Each damaged one gets a line in `notes`."""
        failure = None
        for update in sorted(updates, reverse=True):
            try:
                path = self.checkpoint_path(update)
                if not (checkpoint := load_checkpoint(path)).training:
                    raise UserError(f"{path} holds weights but no optimiser state", "")
                return checkpoint
            except LaterFormatError:
                raise
            except UserError as error:
                failure = error
                notes.append(f"warning: {error.cause}; trying the checkpoint before it")
        if failure:
            raise UserError(
                f"no checkpoint in {self.path} can be read ({failure.cause})",
                "Restore one from a copy, or give another --exp-dir",
            )
        return None

    def prune(self, rollback_points: Sequence[int], keep_last: int, last_good_update: int) -> None:
        saved = self.saved_updates()
        kept = {*saved[-2:], *thinned(rollback_points, keep_last)}
        kept.update([update for update in rollback_points if update <= last_good_update][-1:])
        for update in set(saved) - kept:
            self.checkpoint_path(update).unlink(missing_ok=True)

    def discard_after(self, update: int) -> None:
        for later in self.saved_updates():
            if later > update:
                self.checkpoint_path(later).unlink()


class CheckpointManager:
    """Every rank calls each method. The first one writes, in the background, one file at a time.

    `header` is a checkpoint without tensors: the part that every file of the run shares.
    """

    def __init__(
        self,
        exp_dir: ExpDir,
        state: TrainState,
        ranks: RankGroup,
        header: Checkpoint,
        identity: RunIdentity,
        preset: Mapping[str, object],
        keep_last: int,
    ) -> None:
        self._exp_dir, self._state, self._ranks, self._keep_last = exp_dir, state, ranks, keep_last
        self._header, self._identity, self._preset = header, identity, preset
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None

    def save(self, is_rollback_point: bool) -> None:
        state, progress = self._state, self._state.progress
        update = progress.position.update
        self._ranks.check_same_weights(state.flat.values, update)
        if is_rollback_point and update not in progress.rollback_points:
            progress.rollback_points.append(update)
        if self._ranks.is_first:
            self.flush()  # before copying, so that the host never holds two copies
            tensors = _copy_to_host(state.optimizer_states()), _copy_to_host(state.average)
            training = ResumeState(
                self._identity, asdict(progress), self._preset, progress.schedule.optimizer, *tensors
            )
            kept = (tuple(progress.rollback_points), self._keep_last, progress.monitor.last_good_update)
            checkpoint = replace(self._header, training=training)
            self._write(self._exp_dir.checkpoint_path(update), checkpoint, lambda: self._exp_dir.prune(*kept))

    def save_weights(self, path: Path, result: Mapping[str, object] | None = None) -> None:
        if self._ranks.is_first:
            self.flush()
            self._write(path, replace(self._header, result=result), lambda: None)

    def raise_write_error(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that is under way."""
        if self._writing and self._writing.done():
            self.flush()

    def flush(self) -> None:
        """Return once every checkpoint that was asked for is on the disk, or raise its error."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, path: Path, checkpoint: Checkpoint, afterwards: Callable[[], None]) -> None:
        weights = _copy_to_host(self._state.model.state_dict())
        checkpoint = replace(checkpoint, model=weights, update=self._state.progress.position.update)

        def write() -> None:
            save_checkpoint(path, checkpoint)
            afterwards()

        self._writing = self._writer.submit(write)


def _copy_to_host(value: T) -> T:
    """Training goes on during the write. Also, saving a view of the flat buffer would save the whole buffer."""
    if isinstance(value, Tensor):
        return cast(T, value.detach().to("cpu", copy=True))
    if isinstance(value, dict):
        return cast(T, {key: _copy_to_host(item) for key, item in value.items()})
    return cast(T, type(value)(map(_copy_to_host, value))) if isinstance(value, list | tuple) else value


def thinned(rollback_points: Sequence[int], keep_last: int) -> list[int]:
    """The last few, the first, and between them a series whose gaps double with age."""
    ages = range(len(rollback_points), 0, -1)
    return [
        update
        for index, (update, age) in enumerate(zip(rollback_points, ages, strict=True))
        if age <= keep_last or index % (1 << (age.bit_length() - 1)) == 0
    ]
