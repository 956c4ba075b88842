"""The plan of a run: its batch, length, learning rate and cost, which `zipssl plan` and every run's start print."""

import math
from itertools import islice
from typing import Literal, TypedDict

import numpy as np
import torch

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.sampler import PlannedUpdate, SamplerState
from zipssl.messages import format_bytes, format_count, format_duration
from zipssl.train.checkpointing import ExpDir, thinned
from zipssl.train.hardware import choose_device_type
from zipssl.train.setup import Run, Settings, TaskBuilder, set_up
from zipssl.train.speed import speed_from_arithmetic, time_cpu_updates

_SAMPLED_UPDATES = 12
_LONG_WARMUP_SHARE = 0.3
_HIGH_FOR_BATCH = 1.4  # times the default learning rate; more gets a warning
_WARMUP_NAMES = {"rate": "learning rate", "encoder_hold": "frozen encoder"}
_VALIDATION_COST = 1 / 3  # of training on as much audio
_BASES = {"run": "at the run's own speed", "trial": "by a trial on this machine", "arithmetic": "roughly, untimed"}


class PlannedCorpus(TypedDict):
    hours: float
    share: float  # of the audio drawn
    epochs: float


class Plan(TypedDict):
    stage: str
    notes: list[str]
    warnings: list[str]
    parameters: int
    batch_duration: float
    real_batch_duration: float
    frames_per_update: int
    frame_name: str
    loss_reduction: str
    world_size: int
    max_duration: float | Literal["auto"]
    micro_batches_per_rank: float
    idle_ranks: int
    padding: float
    epoch_hours: float
    updates_per_epoch: float
    epochs: float
    corpora: dict[str, PlannedCorpus]  # empty without a mix
    updates: int
    optimizer: str
    base_lr: float
    default_lr: float
    warmup_updates: dict[str, int]
    device: str
    estimated_seconds: float
    estimate_basis: str  # a key of _BASES
    estimated_bytes: int


def plan_stage(stage: str, stage_settings: Settings, build_task: TaskBuilder[Settings]) -> Plan:
    """Needs no GPU, so that a run can be planned on a login node."""
    settings = stage_settings.training
    run = set_up(stage_settings, build_task, ExpDir(settings.run_dir(stage), stage), settings.world_size or 1)
    device_type = "cuda" if settings.device == "cuda" else choose_device_type(settings, local_ranks=0)
    return make_plan(run, device_type, torch.get_num_threads(), may_try=True)


def make_plan(run: Run, device_type: str, host_threads: int, may_try: bool = False) -> Plan:
    """With `may_try`, the run is timed on a few batches, and cannot be trained afterwards."""
    task, schedule, batcher, position = run.task, run.progress.schedule, run.batcher, run.progress.position
    count = min(_SAMPLED_UPDATES, math.ceil(3 * schedule.epoch_s / schedule.real_batch_s))
    is_finished = run.sampler().is_finished(position)
    # A finished run has no next updates to describe, so its first ones stand in.
    sample = list(islice(run.sampler().updates(SamplerState() if is_finished else position), count))
    parts = [batcher.split(update.sampled) for update in sample]
    padded = sum(len(part) * int(part.lengths.max()) for each in parts for part in each)
    # The first updates are of one length band, so their mean is used only if utterances are longer than the batch.
    real_batch_s = max(schedule.real_batch_s, _mean_s(sample) if all(len(u.sampled) == 1 for u in sample) else 0)
    total_updates, total_s = schedule.total_updates(position), schedule.total_s(position)
    parameters = sum(weight.numel() for weight in run.model.parameters())
    num_saves = total_updates // (run.settings.save_every_n or schedule.save_interval) + 1
    num_kept = len(thinned(range(num_saves), run.settings.keep_last_k)) + 1
    ends_s = {
        "rate": schedule.warmup_s,
        "regularisers": schedule.regularisers_settle_s if run.settings.regularisers else 0,
        "loss": schedule.loss_warmup_s,
        "encoder_hold": schedule.freeze_s,
    }
    notes = [*task.notes, *run.notes]
    if is_finished:
        notes.append(f"the run in {run.exp_dir.path} has no update left; give another --exp-dir for a new one")
    left_s, basis = _time_left(run, device_type, host_threads, may_try)
    plan: Plan = {
        "stage": run.exp_dir.stage,
        "notes": notes,
        "warnings": [],
        "parameters": parameters,
        "batch_duration": schedule.batch_s,
        "real_batch_duration": real_batch_s,
        "frames_per_update": round(real_batch_s * task.frames_per_s),
        "frame_name": task.frame_name,
        "loss_reduction": run.settings.loss_reduction,
        "world_size": batcher.world_size,
        "max_duration": "auto" if run.settings.finds_max_duration(device_type) else batcher.max_duration_s,
        "micro_batches_per_rank": float(np.mean([len(each) for each in parts] or 0)) / batcher.world_size,
        "idle_ranks": max((batcher.world_size - len(each) for each in parts[:-1] or parts), default=0),
        "padding": 1 - sum(int(update.sampled.lengths.sum()) for update in sample) / padded if padded else 0.0,
        "epoch_hours": schedule.epoch_s / 3600,
        "updates_per_epoch": schedule.epoch_s / real_batch_s,
        "epochs": total_s / schedule.epoch_s,
        "corpora": {
            part.name: {
                "hours": part.hours,
                "share": part.share,
                "epochs": part.share * total_s / part.dataset.epoch_s(),
            }
            for part in task.datasets["train"].summaries()
        },
        "updates": total_updates,
        "optimizer": schedule.optimizer,
        "base_lr": schedule.base_lr,
        "default_lr": run.default_lr,
        "warmup_updates": {name: max(1, round(end_s / real_batch_s)) for name, end_s in ends_s.items() if end_s},
        "device": device_type,
        "estimated_seconds": left_s,
        "estimate_basis": basis,
        "estimated_bytes": 4 * parameters * (4 * num_kept + 2),  # with moments and average; final and best without
    }
    plan["warnings"] = _warnings(run, plan)
    return plan


def describe_plan(plan: Plan) -> str:
    per_epoch = plan["updates_per_epoch"]
    warmups = ", ".join(
        f"{_WARMUP_NAMES.get(name, name)} at update {update:,} (epoch {update / per_epoch:.3g})"
        for name, update in plan["warmup_updates"].items()
    )
    cap = "as much as fits in memory" if plan["max_duration"] == "auto" else f"at most {plan['max_duration']:g} s"
    ranks = format_count(plan["world_size"], f"{plan['device']} rank")
    micro_batches = format_count(plan["micro_batches_per_rank"], "micro-batch", "micro-batches")
    lines = [
        *plan["notes"],
        f"effective batch: {plan['batch_duration']:g} s nominal, {plan['real_batch_duration']:.4g} s of audio, "
        f"about {plan['frames_per_update']:,} {plan['frame_name']}, reduced by {plan['loss_reduction']}",
        f"layout: {ranks} x {micro_batches} of {cap}, {plan['padding']:.0%} padding",
        f"length: {format_count(plan['updates'], 'update')}, {format_count(plan['epochs'], 'epoch')} of "
        f"{format_duration(plan['epoch_hours'] * 3600)} and {format_count(per_epoch, 'update')} each",
        *(
            f"  {name}: {each['share']:.1%} of the audio drawn, {format_count(each['epochs'], 'epoch')} "
            f"through its {format_duration(each['hours'] * 3600)}"
            for name, each in plan["corpora"].items()
        ),
        f"learning rate: {plan['base_lr']:.3g} with {plan['optimizer']}; warm-ups end: {warmups or 'there are none'}",
        f"estimates: {format_duration(plan['estimated_seconds'])} of training left ({_BASES[plan['estimate_basis']]}), "
        f"and {format_bytes(plan['estimated_bytes'])} of checkpoints for {plan['parameters'] / 1e6:.1f}M parameters",
        *(f"warning: {text}" for text in plan["warnings"]),
    ]
    return "\n".join(lines)


def _mean_s(updates: list[PlannedUpdate]) -> float:
    return float(np.mean([update.sampled.lengths.sum() for update in updates] or 0)) / SAMPLE_RATE


def _time_left(run: Run, device_type: str, host_threads: int, may_try: bool) -> tuple[float, str]:
    """In seconds, with its basis."""
    schedule, position = run.progress.schedule, run.progress.position
    audio_s = schedule.total_s(position) - position.audio_s
    if run.progress.training_s > 60 or not audio_s:
        return audio_s * run.progress.training_s / position.audio_s, "run"
    interval = run.settings.valid_interval or schedule.valid_interval
    num_validations = math.ceil((schedule.total_updates(position) - position.update) / interval) + 1
    audio_s += num_validations * _VALIDATION_COST * run.task.datasets["dev"].epoch_s()
    if may_try and device_type == "cpu" and (speed := time_cpu_updates(run, host_threads)):
        return audio_s / speed, "trial"
    return audio_s / speed_from_arithmetic(run, device_type, host_threads), "arithmetic"


def _warnings(run: Run, plan: Plan) -> list[str]:
    settings, found = run.settings, []
    remedies = {
        "rate": "--warmup-batches",
        "regularisers": "--ref-duration",
        "encoder_hold": "--freeze-encoder-updates",
    }
    for name, remedy in remedies.items():
        share = plan["warmup_updates"].get(name, 0) / max(plan["updates"], 1)
        if share > _LONG_WARMUP_SHARE and plan["warmup_updates"][name] > 2:
            found.append(
                f"the warm-up of the {_WARMUP_NAMES.get(name, name)} covers {min(share, 1):.0%} of the run; "
                f"lower {remedy}, or train for longer"
            )
    if plan["optimizer"] == "rubik" and (settings.lr_batches or settings.lr_epochs or settings.lr_hours):
        found.append("--lr-batches, --lr-epochs and --lr-hours are ignored: Rubik's rate falls over the whole run")
    if plan["idle_ranks"] > 0:
        found.append(
            f"up to {plan['idle_ranks']} of {plan['world_size']} ranks will idle, as an update has fewer "
            "utterances than ranks; the result is the same, but fewer ranks or a larger batch would waste less"
        )
    if plan["base_lr"] > _HIGH_FOR_BATCH * plan["default_lr"]:
        found.append(
            f"the learning rate {plan['base_lr']:g} is high for a batch of {plan['batch_duration']:g} s; "
            f"without --base-lr it would be {plan['default_lr']:g}"
        )
    if isinstance(settings.max_duration, float) and not (settings.accum_grad or settings.batch_duration):
        icefall_s = settings.max_duration * plan["world_size"]
        if not math.isclose(icefall_s, plan["batch_duration"]):
            plan["notes"].append(
                f"--max-duration only caps memory here, and the batch stays {plan['batch_duration']:g} s; "
                f"add --accum-grad 1 for icefall's meaning, a batch of {icefall_s:g} s"
            )
    if settings.world_size and settings.world_size != plan["world_size"]:
        found.append(f"--world-size {settings.world_size} is ignored: torchrun started {plan['world_size']}")
    return found
