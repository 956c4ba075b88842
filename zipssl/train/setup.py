"""From flags and a folder to a run that is ready to start or resume. Nothing here writes."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar, cast

import torch

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.checkpoint import Checkpoint, RunIdentity, find_checkpoint, load_checkpoint
from zipssl.config import flag, flatten, from_dict
from zipssl.data.microbatches import MicroBatcher
from zipssl.data.sampler import Sampler
from zipssl.errors import UserError
from zipssl.files import Json, strict_json
from zipssl.models.encoder import EncoderModel
from zipssl.train.checkpointing import ExpDir
from zipssl.train.progress import Progress
from zipssl.train.result import TrainResult
from zipssl.train.schedule import choose_batcher, new_schedule, resumed_schedule
from zipssl.train.settings import StageSettings, TrainingSettings
from zipssl.train.task import LoopTask

Settings = TypeVar("Settings", bound=StageSettings)
TaskBuilder = Callable[[Settings, Checkpoint | None], LoopTask]  # given the checkpoint that is resumed
_FIXED_AT_START = (
    *("warmup_batches", "warmup_start", "lr_batches", "lr_epochs", "lr_hours"),
    *("ref_duration", "freeze_encoder_updates"),
)
_REPORTED_ELSEWHERE = ("batch_duration", "base_lr", "optimizer", "init", "model", "exp_dir", "start_epoch")


@dataclass
class Run:
    task: LoopTask
    settings: TrainingSettings
    flags: Mapping[str, Json]  # every setting of the stage, by name
    identity: RunIdentity
    exp_dir: ExpDir
    progress: Progress
    batcher: MicroBatcher
    resumed: Checkpoint | None  # until the trainer has taken its tensors
    notes: list[str]

    @cached_property
    def model(self) -> EncoderModel:
        torch.default_generator.manual_seed(self.settings.seed)
        return self.task.build_model()

    def sampler(self) -> Sampler:
        schedule, dataset = self.progress.schedule, self.task.datasets["train"]
        return dataset.sampler(self.settings.seed, schedule.batch_s, schedule.num_epochs, schedule.num_updates)

    def hours_drawn(self) -> dict[str, float]:
        """From each part of a mix so far, as keys of the metrics."""
        pairs = zip(self.task.datasets["train"].summaries(), self.progress.position.cursors, strict=False)
        return {f"{part.name}/hours": samples / SAMPLE_RATE / 3600 for part, (_, _, samples) in pairs}

    @property
    def default_lr(self) -> float:
        return self.task.defaults.lr_for(self.progress.schedule.batch_s, self.progress.schedule.optimizer)

    def finished_result(self) -> TrainResult | None:
        if not self.sampler().is_finished(self.progress.position) or not self.exp_dir.final_path.exists():
            return None
        try:
            result = load_checkpoint(self.exp_dir.final_path).result
        except UserError:  # a damaged file is written again from the last checkpoint
            return None
        if not result or result["updates"] != self.progress.position.update:
            return None
        # The saved path is stale if the folder has moved. Version 1 did not record the encoder's path.
        return cast(TrainResult, {"path": "unknown", **result, "checkpoint": str(self.exp_dir.final_path)})


def set_up(stage_settings: Settings, build_task: TaskBuilder[Settings], exp_dir: ExpDir, world_size: int) -> Run:
    settings, flags = stage_settings.training, _as_json(flatten(stage_settings))
    notes: list[str] = []
    resumed = exp_dir.load_latest(exp_dir.resumable_updates(), notes)
    _check_exp_dir(exp_dir, resumed, settings)
    saved = resumed.training if resumed else None
    task = build_task(stage_settings, resumed)
    flags |= task.chosen_flags
    kept_flags = {"seed": settings.seed, "loss_reduction": settings.loss_reduction, **task.identity_flags}
    identity = RunIdentity(
        _as_json(kept_flags | task.encoder_config.identity()),
        task.identity_data,
        _init_checksum(settings.init, saved.identity if saved else None, exp_dir),
    )
    if resumed and saved:
        _check_same_run(saved.identity, identity, exp_dir)
        progress = from_dict(Progress, saved.progress)
        position = progress.position
        progress.schedule, changes = resumed_schedule(progress.schedule, settings, task.defaults, world_size, position)
        notes += [f"resuming from {exp_dir.checkpoint_path(position.update)}", *changes]
        notes += _changed_flags(resumed.settings, flags)
    else:
        epoch_s = task.datasets["train"].epoch_s()
        progress = Progress(new_schedule(settings, task.defaults, world_size, epoch_s))
    batcher = choose_batcher(settings, task.defaults, progress.schedule, world_size)
    return Run(task, settings, flags, identity, exp_dir, progress, batcher, resumed, notes)


def _as_json(values: Mapping[str, object]) -> dict[str, Json]:
    return {name: strict_json(value) for name, value in values.items()}


def _changed_flags(saved: Mapping[str, Json], asked: Mapping[str, Json]) -> list[str]:
    changed = [name for name, value in asked.items() if saved.get(name, value) != value]
    notes = [
        f"warning: {flag(name)} is ignored: the schedules were fixed when the run started"
        for name in changed
        if name in _FIXED_AT_START and asked[name] is not None
    ]
    others = [
        f"{flag(name)} {_shown(asked[name])} (was {_shown(saved[name])})"
        for name in changed
        if name not in (*_FIXED_AT_START, *_REPORTED_ELSEWHERE)
    ]
    return [*notes, f"flags that differ from last time: {', '.join(others)}"] if others else notes


def _shown(value: Json) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else "none" if value is None else str(value)


def _check_exp_dir(exp_dir: ExpDir, resumed: Checkpoint | None, settings: TrainingSettings) -> None:
    if resumed and resumed.stage != exp_dir.stage:
        raise UserError(f"{exp_dir.path} holds a {resumed.stage} run", "Give another --exp-dir")
    if not resumed and exp_dir.final_path.exists():
        raise UserError(
            f"{exp_dir.path} holds a finished run, without the checkpoints to go on from",
            f"Give another --exp-dir, with --init {exp_dir.final_path} to start from its weights",
        )
    if not resumed and settings.start_epoch > 1:
        raise UserError(
            f"--start-epoch {settings.start_epoch} asks to resume, but {exp_dir.path} has no checkpoint",
            "Give the run's --exp-dir, or drop --start-epoch; --init starts from any checkpoint's weights",
        )


def _init_checksum(init: Path | None, saved: RunIdentity | None, exp_dir: ExpDir) -> str | None:
    """A resume needs neither the flag nor its file, but must not be given another file."""
    saved_checksum = saved.init_checksum if saved else None
    if init is None:
        return saved_checksum
    try:
        path = find_checkpoint(init, excluded_dir=exp_dir.path if saved else None)
    except UserError:
        if saved_checksum is None:
            raise
        return saved_checksum
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _check_same_run(saved: RunIdentity, asked: RunIdentity, exp_dir: ExpDir) -> None:
    """Only what was saved is compared, so that a later release may add to the identity."""
    compared = [
        *((name.replace("_", " "), value, asked.data.get(name)) for name, value in saved.data.items()),
        *((flag(name), value, asked.flags.get(name)) for name, value in saved.flags.items()),
        ("--init weights, by checksum", saved.init_checksum, asked.init_checksum),
    ]
    if differences := [
        f"{name} (was {_shown(was)}, is now {_shown(now)})" for name, was, now in compared if was != now
    ]:
        remedy = "Give another --exp-dir for a new run, or restore them to resume this one"
        if saved.data.get("cuts") != asked.data.get("cuts"):
            remedy += ". The cuts include a mix's shares; a new run takes this one's weights with --init"
        raise UserError(f"{exp_dir.path} holds a run with other {'; '.join(differences)}", remedy)
