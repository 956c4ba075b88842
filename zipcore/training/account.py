"""The account of a run: what `zipssl plan` prints, and every run as it starts."""

import math
from itertools import islice
from typing import Any

import numpy as np

from zipcore.messages import format_bytes, format_duration
from zipcore.rates import FRAME_RATE_HZ, SAMPLE_RATE
from zipcore.training.folder import thinned
from zipcore.training.planner import Position, Update
from zipcore.training.setup import Run
from zipcore.training.sizes import flops_per_frame, frontend_flops_per_frame

_SAMPLED_UPDATES = 12
_LONG_WARMUP_SHARE = 0.3
_HIGH_FOR_BATCH = 1.4
# Model arithmetic per second: a core's as measured with `base` in bf16, a GPU's from k2SSL's published V100 hours.
_CORE_FLOPS, _GPU_FLOPS = 1.5e11, 1.1e13
_OVERHEAD_FLOPS_PER_FRAME = 5e6  # what `tiny` spends outside its matrix products


def account(run: Run, device_type: str, host_threads: int) -> dict[str, Any]:
    task, schedule, layout, position = run.task, run.state.schedule, run.layout, run.state.position
    count = min(_SAMPLED_UPDATES, math.ceil(3 * schedule.epoch_s / schedule.real_batch_s))
    is_finished = run.planner().is_finished(position)
    # A finished run has no next updates to describe, so its first ones stand in.
    sample = list(islice(run.planner().updates(Position() if is_finished else position), count))
    parts = [layout.cut(update.draws) for update in sample]
    padded = sum(len(part) * int(part.lengths.max()) for each in parts for part in each)
    # The first updates are of one length band, so they tell only if utterances outgrow the batch.
    real_batch_s = max(schedule.real_batch_s, _mean_s(sample) if all(len(u.draws) == 1 for u in sample) else 0)
    total_updates, total_s = schedule.total_updates(position), schedule.total_s(position)
    parameters = sum(weight.numel() for weight in run.model.parameters())
    num_saves = total_updates // (run.settings.save_every_n or schedule.save_interval) + 1
    num_kept = len(thinned(range(num_saves), run.settings.keep_last_k)) + 1
    ends_s = {
        "rate": schedule.warmup_s,
        "regularisers": schedule.regularisers_settle_s if run.settings.regularisers else 0,
        "loss": schedule.loss_warmup_s,
        "encoder_hold": schedule.hold_s,
    }
    notes = [*task.notes, *run.notes]
    if is_finished:
        notes.append(f"the run in {run.folder.path} has no update left; give another --exp-dir for a new one")
    figures: dict[str, Any] = {
        "stage": task.stage,
        "notes": notes,
        "parameters": parameters,
        "batch_duration": schedule.batch_s,
        "real_batch_duration": real_batch_s,
        "frames_per_update": round(real_batch_s * task.frames_per_s),
        "frame_name": task.frame_name,
        "loss_reduction": run.settings.loss_reduction,
        "world_size": layout.world_size,
        "max_duration": "auto" if run.settings.finds_max_duration(device_type) else layout.max_duration_s,
        "micro_batches_per_rank": float(np.mean([len(each) for each in parts] or 0)) / layout.world_size,
        "idle_ranks": max((layout.world_size - len(each) for each in parts[:-1] or parts), default=0),
        "padding": 1 - sum(int(update.draws.lengths.sum()) for update in sample) / padded if padded else 0.0,
        "epoch_hours": schedule.epoch_s / 3600,
        "updates_per_epoch": schedule.epoch_s / real_batch_s,
        "epochs": total_s / schedule.epoch_s,
        "updates": total_updates,
        "optimizer": schedule.optimizer,
        "base_lr": schedule.base_lr,
        "default_lr": task.recipe.rate_for(schedule.batch_s, schedule.optimizer),
        "warmup_updates": {name: max(1, round(end_s / real_batch_s)) for name, end_s in ends_s.items() if end_s},
        "device": device_type,
        "estimated_seconds": (total_s - position.audio_s) / _speed(run, device_type, host_threads),
        "estimated_bytes": 4 * parameters * (4 * num_kept + 2),  # with moments and average; final and best without
    }
    return figures | {"warnings": _warnings(run, figures)}


def describe_account(figures: dict[str, Any]) -> str:
    per_epoch = figures["updates_per_epoch"]
    warmups = ", ".join(
        f"{name.replace('_', ' ')} at update {update:,} (epoch {update / per_epoch:.3g})"
        for name, update in figures["warmup_updates"].items()
    )
    cap = "a size to be found" if figures["max_duration"] == "auto" else f"at most {figures['max_duration']:g} s"
    lines = [
        *figures["notes"],
        f"effective batch: {figures['batch_duration']:g} s nominal, {figures['real_batch_duration']:.4g} s of audio, "
        f"about {figures['frames_per_update']:,} {figures['frame_name']}, reduced by {figures['loss_reduction']}",
        f"layout: {figures['world_size']} {figures['device']} rank(s) x {figures['micro_batches_per_rank']:.3g} "
        f"micro-batch(es) of {cap}, {figures['padding']:.0%} padding",
        f"length: {figures['updates']:,} updates, {figures['epochs']:.4g} epochs of "
        f"{format_duration(figures['epoch_hours'] * 3600)} and {per_epoch:,.1f} updates each",
        f"rate: {figures['base_lr']:.3g} with {figures['optimizer']}; warm-ups end: {warmups or 'there are none'}",
        f"estimates: {format_duration(figures['estimated_seconds'])} to go on fast hardware, and "
        f"{format_bytes(figures['estimated_bytes'])} of checkpoints for {figures['parameters'] / 1e6:.1f}M parameters",
        *(f"warning: {text}" for text in figures["warnings"]),
    ]
    return "\n".join(lines)


def _mean_s(updates: list[Update]) -> float:
    return float(np.mean([update.draws.lengths.sum() for update in updates] or 0)) / SAMPLE_RATE


def _speed(run: Run, device_type: str, host_threads: int) -> float:
    """Audio seconds per second: as measured so far, or else from the model's arithmetic."""
    if run.state.training_s > 60:
        return run.state.position.audio_s / run.state.training_s
    config = run.task.encoder_config
    per_frame = flops_per_frame(config) + frontend_flops_per_frame(config) + _OVERHEAD_FLOPS_PER_FRAME
    flops = _GPU_FLOPS * run.layout.world_size if device_type == "cuda" else _CORE_FLOPS * host_threads
    return flops / (3 * per_frame * FRAME_RATE_HZ)


def _warnings(run: Run, figures: dict[str, Any]) -> list[str]:
    settings, found = run.settings, []
    remedies = {
        "rate": "--warmup-batches",
        "regularisers": "--ref-duration",
        "encoder_hold": "--freeze-encoder-updates",
    }
    for name, remedy in remedies.items():
        share = figures["warmup_updates"].get(name, 0) / max(figures["updates"], 1)
        if share > _LONG_WARMUP_SHARE and figures["warmup_updates"][name] > 2:
            found.append(
                f"the warm-up of the {name.replace('_', ' ')} covers {min(share, 1):.0%} of the run; "
                f"lower {remedy}, or train for longer"
            )
    if figures["idle_ranks"] > 0:
        found.append(
            f"up to {figures['idle_ranks']} of {figures['world_size']} ranks will idle, as an update has fewer "
            "utterances than ranks; the result is the same, but fewer ranks or a larger batch would waste less"
        )
    if figures["base_lr"] > _HIGH_FOR_BATCH * figures["default_lr"]:
        found.append(
            f"the rate {figures['base_lr']:g} is high for a batch of {figures['batch_duration']:g} s; "
            f"without --base-lr it would be {figures['default_lr']:g}"
        )
    if isinstance(settings.max_duration, float) and not (settings.accum_grad or settings.batch_duration):
        icefall_s = settings.max_duration * figures["world_size"]
        if not math.isclose(icefall_s, figures["batch_duration"]):
            figures["notes"].append(
                f"--max-duration only caps memory here, and the batch stays {figures['batch_duration']:g} s; "
                f"add --accum-grad 1 for icefall's meaning, a batch of {icefall_s:g} s"
            )
    if settings.world_size and settings.world_size != figures["world_size"]:
        found.append(f"--world-size {settings.world_size} is ignored: torchrun started {figures['world_size']} ranks")
    return found
