"""Saving a run, and taking it back to where it was well."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor

from zipcore.checkpoint import save_checkpoint
from zipcore.errors import UserError
from zipcore.files import write_json
from zipcore.messages import say
from zipcore.training.guards import Divergence
from zipcore.training.learner import Learner
from zipcore.training.ranks import Ranks
from zipcore.training.setup import Run
from zipcore.training.state import RunState

MAX_RECOVERIES = 3  # in a row: one that is followed by a long healthy stretch is forgotten
_FORGOTTEN_AFTER_SHARE = 0.2  # of the run


class Keeper:
    """Every rank calls each method. The first one writes, in the background, one file at a time."""

    def __init__(self, run: Run, learner: Learner, ranks: Ranks) -> None:
        self._run, self._learner, self._ranks = run, learner, ranks
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._writing: Future[None] | None = None

    def save(self, is_landmark: bool) -> None:
        """Rollbacks go only to landmarks, which fall on fixed updates, so a stop or a slow host cannot alter them."""
        run, state = self._run, self._run.state
        update = state.position.update
        self._ranks.check_same_weights(self._learner.flat.values, update)
        if is_landmark and update not in state.landmarks:
            state.landmarks.append(update)
        if self._ranks.is_first:
            training = {"identity": run.identity, "state": state.to_dict(), "learner": self._learner.state_dict()}
            training["preset"] = dataclasses.asdict(run.task.preset)
            kept = (tuple(state.landmarks), run.settings.keep_last_k, state.health.last_good_update)
            self._write(run.folder.checkpoint_path(update), {"training": training}, lambda: run.folder.prune(*kept))

    def save_weights(self, path: Path, **extra: Any) -> None:
        if self._ranks.is_first:
            self._write(path, extra, lambda: None)

    def check(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that is under way."""
        if self._writing and self._writing.done():
            self.flush()

    def flush(self) -> None:
        """Return once every checkpoint that was asked for is on the disk, or raise its error."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, path: Path, extra: dict[str, Any], afterwards: Callable[[], None]) -> None:
        self.flush()  # first, so that the host never holds two snapshots
        run = self._run
        content = {
            "stage": run.task.stage,
            "model": self._learner.weights(),
            "encoder": dataclasses.asdict(run.task.encoder_config),
            "task": run.task.record,
            "settings": run.flags,
            "update": run.state.position.update,
            **_snapshot(extra),
        }

        def write() -> None:
            save_checkpoint(path, content)
            afterwards()

        self._writing = self._writer.submit(write)

    def roll_back(self, divergence: Divergence) -> str:
        """Restore the last good landmark with a lower rate, and say what was done. The caller saves the result."""
        run, failed = self._run, self._run.state
        self.flush()
        self._check_may_recover(divergence)
        self._ranks.gather(None)  # until the first rank has written and pruned
        good = set(run.folder.saved_updates()) & {u for u in failed.landmarks if u <= divergence.last_good_update}
        notes: list[str] = []
        checkpoint = run.folder.newest_whole(sorted(good), notes)
        if checkpoint is None:
            raise UserError(
                f"the run diverged: {divergence.symptom}; and {run.folder.path} has no checkpoint from before that",
                "Start again in another --exp-dir, with a lower --base-lr",
            )
        self._learner.restore(checkpoint)
        self._ranks.gather(None)
        state = RunState.from_dict(checkpoint["training"]["state"])
        default_lr = run.task.recipe.rate_for(failed.schedule.batch_s, failed.schedule.optimizer)
        base_lr = min(failed.schedule.base_lr / 2, default_lr)
        state.schedule = dataclasses.replace(failed.schedule, base_lr=base_lr)
        if checkpoint["training"]["learner"]["optimizer"] != state.schedule.optimizer:
            state.schedule = dataclasses.replace(state.schedule, rewarm_from_s=state.position.audio_s)
        elif (state.schedule.rewarm_from_s or 0) > state.position.audio_s:
            state.schedule = dataclasses.replace(state.schedule, rewarm_from_s=None)
        state.recoveries = [*failed.recoveries, {"update": failed.position.update, "symptom": divergence.symptom}]
        state.best_valid = failed.best_valid
        run.state = state
        if self._ranks.is_first:
            for note in notes:
                say(note)
            run.folder.discard_after(state.position.update)
        return (
            f"{divergence.symptom}; rolling back from update {failed.position.update} to {state.position.update}, "
            f"and lowering the rate from {failed.schedule.base_lr:.3g} to {base_lr:.3g}"
        )

    def _check_may_recover(self, divergence: Divergence) -> None:
        run, state = self._run, self._run.state
        since = state.position.update - _FORGOTTEN_AFTER_SHARE * state.schedule.planned_updates
        tries = sum(recovery["update"] >= since for recovery in state.recoveries)
        if run.settings.auto_recover and tries < MAX_RECOVERIES:
            return
        if self._ranks.is_first:
            note = {"format_version": 1, "last_good_update": divergence.last_good_update}
            write_json(run.folder.diverged_path, note)
        self._ranks.gather(None)  # the first error ends every rank
        why = f"{tries} rollbacks did not help" if run.settings.auto_recover else "--auto-recover is off"
        last_path = run.folder.checkpoint_path(max(run.folder.saved_updates(), default=0))
        raise UserError(
            f"the run diverged at update {state.position.update}, at a rate of {state.schedule.base_lr:.3g}: "
            f"{divergence.symptom}; {why}",
            f"`zipssl diagnose {last_path}` shows which module went wrong. If the log names the same cuts each time, "
            "remove them; in fp16, try --precision bf16 or fp32; else lower --base-lr. "
            "Repeating the command goes on from the last good checkpoint, and deletes the later ones",
        )


def _snapshot(value: Any) -> Any:
    """A copy on the host, which later updates leave alone."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_snapshot, value))
    return value
