"""From flags and a folder to a run that is ready to start or go on. Nothing here writes."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zipcore.checkpoint import find_checkpoint, load_checkpoint
from zipcore.errors import UserError
from zipcore.files import strict_json
from zipcore.settings import flag, flatten
from zipcore.training.folder import RunFolder
from zipcore.training.microbatches import Layout
from zipcore.training.order import epoch_duration_s
from zipcore.training.planner import Planner
from zipcore.training.schedule import choose_layout, new_schedule, resumed_schedule
from zipcore.training.settings import TrainingSettings
from zipcore.training.state import RunState
from zipcore.training.task import Task

# A stage's settings, with the shared ones under `.training`, and the checkpoint being resumed.
TaskBuilder = Callable[[Any, Mapping[str, Any] | None], Task]
_FIXED_AT_START = (
    "warmup_batches",
    "warmup_start",
    "lr_batches",
    "lr_epochs",
    "lr_hours",
    "ref_duration",
    "freeze_encoder_updates",
)
_KEPT_OR_REPORTED = ("batch_duration", "base_lr", "optimizer", "init", "model", "exp_dir", "start_epoch")


@dataclass
class Run:
    task: Task
    settings: TrainingSettings
    flags: dict[str, Any]
    identity: dict[str, Any]
    folder: RunFolder
    state: RunState
    layout: Layout
    resumed: dict[str, Any] | None  # the checkpoint, until the trainer has taken its tensors
    notes: list[str]

    @cached_property
    def model(self) -> nn.Module:
        torch.default_generator.manual_seed(self.settings.seed)
        return self.task.build_model()

    def planner(self) -> Planner:
        schedule = self.state.schedule
        items = self.task.items("train")
        return Planner(items, self.settings.seed, schedule.batch_s, schedule.num_epochs, schedule.num_updates)

    def finished_result(self) -> dict[str, Any] | None:
        if not self.planner().is_finished(self.state.position) or not self.folder.final_path.exists():
            return None
        try:
            result: dict[str, Any] = load_checkpoint(self.folder.final_path)["result"]
        except (UserError, KeyError):  # the last checkpoint can make it again
            return None
        if result["updates"] != self.state.position.update:
            return None
        return result | {"checkpoint": str(self.folder.final_path)}  # the folder may have moved


def set_up(stage_settings: Any, build_task: TaskBuilder, folder: RunFolder, world_size: int) -> Run:
    settings: TrainingSettings = stage_settings.training
    flags = strict_json(flatten(stage_settings))
    notes: list[str] = []
    resumed = folder.newest_whole(folder.resumable_updates(), notes)
    _check_folder(folder, resumed, settings)
    task = build_task(stage_settings, resumed)
    identity = {"--seed": settings.seed, "--loss-reduction": settings.loss_reduction, **task.identity}
    identity = strict_json(identity | {"--init": _init_identity(settings.init, resumed, folder)})
    if resumed is None:
        state = RunState(new_schedule(settings, task.recipe, world_size, epoch_duration_s(task.items("train"))))
    else:
        _check_same_run(resumed["training"]["identity"], identity, folder)
        state = RunState.from_dict(resumed["training"]["state"])
        state.schedule, changes = resumed_schedule(state.schedule, settings, task.recipe, world_size, state.position)
        notes += [f"resuming from {folder.checkpoint_path(state.position.update)}", *changes]
        notes += _changed_flags(resumed["settings"], flags)
    layout = choose_layout(settings, task.recipe, state.schedule, world_size)
    return Run(task, settings, flags, identity, folder, state, layout, resumed, notes)


def _changed_flags(saved: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    changed = [name for name, value in asked.items() if saved.get(name, value) != value]
    notes = [
        f"warning: {flag(name)} is ignored: the schedules were fixed when the run started"
        for name in changed
        if name in _FIXED_AT_START and asked[name] is not None
    ]
    others = [
        f"{flag(name)} {_shown(asked[name])} (was {_shown(saved[name])})"
        for name in changed
        if name not in (*_FIXED_AT_START, *_KEPT_OR_REPORTED)
    ]
    return [*notes, f"flags that differ from last time: {', '.join(others)}"] if others else notes


def _shown(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else "none" if value is None else str(value)


def _check_folder(folder: RunFolder, resumed: Mapping[str, Any] | None, settings: TrainingSettings) -> None:
    if resumed is not None and resumed["stage"] != folder.stage:
        raise UserError(f"{folder.path} holds a {resumed['stage']} run", "Give another --exp-dir")
    if resumed is None and folder.final_path.exists():
        raise UserError(
            f"{folder.path} holds a finished run, without the checkpoints to go on from",
            f"Give another --exp-dir, with --init {folder.final_path} to start from its weights",
        )
    if resumed is None and settings.start_epoch > 1:
        raise UserError(
            f"--start-epoch {settings.start_epoch} asks to resume, but {folder.path} has no checkpoint",
            "Give the run's --exp-dir, or drop --start-epoch; --init starts from any checkpoint's weights",
        )


def _init_identity(init: Path | None, resumed: Mapping[str, Any] | None, folder: RunFolder) -> str | None:
    """A resume needs neither the flag nor the file any more, but must not be given another."""
    saved = resumed["training"]["identity"]["--init"] if resumed else None
    if init is None:
        return saved
    try:
        path = find_checkpoint(init, passing_over=folder.path if resumed else None)
    except UserError:
        if saved is None:
            raise
        return str(saved)
    with open(path, "rb") as file:
        return f"the file with checksum {hashlib.file_digest(file, 'sha256').hexdigest()[:12]}"


def _check_same_run(saved: Mapping[str, Any], asked: Mapping[str, Any], folder: RunFolder) -> None:
    differences = [
        f"{name} (was {_shown(value)}, is now {_shown(asked.get(name))})"
        for name, value in saved.items()
        if asked.get(name) != value
    ]
    if differences:
        raise UserError(
            f"{folder.path} holds a run with other {'; '.join(differences)}",
            "Give another --exp-dir for a new run, or restore them to resume this one",
        )
