"""A run's batch size, learning rate and schedules: fixed at its start, saved with it, and driven by audio seen."""

import math
from dataclasses import dataclass, replace

from zipssl.data.microbatches import MicroBatcher
from zipssl.data.sampler import REAL_SHARE, SamplerState
from zipssl.errors import UserError
from zipssl.messages import format_count
from zipssl.optim.schedules import OptimizerName, eden_factor, rubik_factor
from zipssl.train.settings import TrainingSettings

# Each optimiser's learning rate relative to ScaledAdam's, and the power of the batch size that it grows with.
_RATE_FACTORS = {"scaled-adam": 1.0, "adamw": 0.04, "muon": 0.05}
_RATE_EXPONENT = 0.5
RUBIK_LR_FACTOR = 0.5  # gives `base` the rate that Rubik's author uses
PUBLISHED_LR = 0.045  # for a batch of 4,800 s; nothing higher is known to be safe for a large model
_PUBLISHED_REF_DURATION_S = 600.0
_REGULARISERS_SETTLE_AT = 20_000  # ticks

# The largest share of a short run that each default length may take.
_WARMUP_SHARE = 0.1
_DECAY_SHARES = (0.3, 0.6)
_REGULARISER_SHARE = 0.25
_LOSS_WARMUP_SHARE = 0.25
_REWARM_UPDATES = 50
_LOW_END_RATE_SHARE = 0.2
_SETS_RUBIKS_END = ("optimizer", "num_epochs", "num_updates", "batch_s")


@dataclass(frozen=True)
class ScheduleDefaults:
    """A task's defaults for its model and corpus. Counts of updates hold at `batch_s`, in a long run."""

    batch_s: float
    max_duration_s: float
    base_lr: float
    num_epochs: int
    warmup_updates: float
    decay_updates: tuple[float, float]
    max_lr: float
    loss_warmup_updates: float = 0
    freeze_share: float = 0  # of the run, in which only the head learns
    freeze_updates: float | None = None  # given by the user, in place of `freeze_share`
    encoder_lr_scale: float = 1
    rubik_lr_factor: float = RUBIK_LR_FACTOR

    def lr_for(self, batch_s: float, optimizer: str) -> float:
        rate = min(self.base_lr * (batch_s / self.batch_s) ** _RATE_EXPONENT, self.max_lr)
        factor = self.rubik_lr_factor if optimizer == "rubik" else _RATE_FACTORS[optimizer]
        return float(f"{rate * factor:.3g}")


@dataclass(frozen=True)
class Schedule:
    """Every length is in seconds of real audio, except the nominal `batch_s`."""

    batch_s: float
    base_lr: float
    optimizer: OptimizerName
    num_epochs: int | None
    num_updates: int | None
    epoch_s: float
    warmup_s: float
    warmup_start: float
    decay_s: tuple[float, float]
    regulariser_tick_s: float
    loss_warmup_s: float
    freeze_s: float
    planned_updates: int  # sets the default intervals and the guards' window
    given_batch_s: float | None
    given_base_lr: float | None
    rewarm_from_s: float | None = None
    anneal_s: float = 0.0  # where Rubik's schedule ends. Unlike Eden's lengths, it follows the run's.

    @property
    def real_batch_s(self) -> float:
        return self.batch_s * REAL_SHARE

    @property
    def regularisers_settle_s(self) -> float:
        return self.regulariser_tick_s * _REGULARISERS_SETTLE_AT

    @property
    def valid_interval(self) -> int:
        return self.interval(5, at_most=3000)

    @property
    def save_interval(self) -> int:
        return max(10, self.interval(10, at_most=2000))

    def lr(self, audio_s: float) -> float:
        warmed = audio_s / self.warmup_s if self.warmup_s else 1.0
        if self.optimizer == "rubik":  # Of Eden it takes only the warm-up, which it has none of by default.
            share = rubik_factor(audio_s / self.anneal_s) * eden_factor(0, 0, warmed, self.warmup_start)
        else:
            share = eden_factor(audio_s / self.decay_s[0], audio_s / self.decay_s[1], warmed, self.warmup_start)
        rate = self.base_lr * share
        if self.rewarm_from_s is None:
            return rate
        return rate * min(1.0, (audio_s - self.rewarm_from_s) / (_REWARM_UPDATES * self.real_batch_s))

    def interval(self, times_per_run: int, at_most: int) -> int:
        """The default number of updates between two logs, validations or checkpoints."""
        return min(max(1, self.planned_updates // times_per_run), at_most)

    def loss_warmup(self, audio_s: float) -> float:
        return min(1.0, audio_s / self.loss_warmup_s) if self.loss_warmup_s else 1.0

    def total_s(self, position: SamplerState) -> float:
        """An estimate of the clock at the end of the run."""
        if self.num_updates is not None:
            return position.audio_s + max(0, self.num_updates - position.update) * self.real_batch_s
        return max(position.audio_s, (self.num_epochs or 0) * self.epoch_s)

    def total_updates(self, position: SamplerState) -> int:
        return position.update + math.ceil((self.total_s(position) - position.audio_s) / self.real_batch_s - 1e-6)


def new_schedule(settings: TrainingSettings, defaults: ScheduleDefaults, world_size: int, epoch_s: float) -> Schedule:
    batch_s = _asked_batch_s(settings, defaults, world_size) or defaults.batch_s
    update_s, default_update_s = batch_s * REAL_SHARE, defaults.batch_s * REAL_SHARE
    num_epochs = None if settings.num_updates else settings.num_epochs or defaults.num_epochs
    total_s = num_epochs * epoch_s if num_epochs else (settings.num_updates or 0) * update_s

    def length_s(given: float | None, unit_s: float, default_s: float, share: float) -> float:
        return min(default_s, share * total_s) if given is None else given * unit_s

    optimizer = settings.optimizer or "scaled-adam"
    # A smaller batch warms up over more updates but less audio, as its rate is lower.
    warmup_s = 0 if optimizer == "rubik" else defaults.warmup_updates * math.sqrt(update_s * default_update_s)
    second_decay = (settings.lr_hours, 3600 * REAL_SHARE) if settings.lr_hours else (settings.lr_epochs, epoch_s)
    return Schedule(
        batch_s=batch_s,
        base_lr=settings.base_lr or defaults.lr_for(batch_s, optimizer),
        optimizer=optimizer,
        num_epochs=num_epochs,
        num_updates=settings.num_updates,
        epoch_s=epoch_s,
        warmup_s=length_s(settings.warmup_batches, update_s, warmup_s, _WARMUP_SHARE),
        warmup_start=settings.warmup_start,
        decay_s=(
            length_s(settings.lr_batches, update_s, defaults.decay_updates[0] * default_update_s, _DECAY_SHARES[0]),
            length_s(*second_decay, defaults.decay_updates[1] * default_update_s, _DECAY_SHARES[1]),
        ),
        regulariser_tick_s=length_s(
            settings.ref_duration,
            REAL_SHARE,
            _PUBLISHED_REF_DURATION_S * REAL_SHARE,
            _REGULARISER_SHARE / _REGULARISERS_SETTLE_AT,
        ),
        loss_warmup_s=min(defaults.loss_warmup_updates * default_update_s, _LOSS_WARMUP_SHARE * total_s),
        freeze_s=length_s(defaults.freeze_updates, update_s, math.inf, defaults.freeze_share),
        planned_updates=max(1, round(total_s / update_s)),
        given_batch_s=settings.batch_duration,
        given_base_lr=settings.base_lr,
        anneal_s=total_s,
    )


def resumed_schedule(
    saved: Schedule, settings: TrainingSettings, defaults: ScheduleDefaults, world_size: int, position: SamplerState
) -> tuple[Schedule, list[str]]:
    """The saved schedule with what the user has changed on purpose, and a line for each change."""
    schedule, notes = saved, []
    asked_batch_s = _asked_batch_s(settings, defaults, world_size)
    if settings.batch_duration and settings.batch_duration != saved.given_batch_s:
        schedule = replace(schedule, batch_s=settings.batch_duration, given_batch_s=settings.batch_duration)
    if schedule.batch_s != saved.batch_s:
        notes.append(f"the batch changes from {saved.batch_s:g} s to {schedule.batch_s:g} s; the schedules continue")
        if saved.given_base_lr is None:
            ratio = defaults.lr_for(schedule.batch_s, saved.optimizer) / defaults.lr_for(saved.batch_s, saved.optimizer)
            schedule = replace(schedule, base_lr=saved.base_lr * ratio)
    elif asked_batch_s and not math.isclose(asked_batch_s, saved.batch_s):
        notes.append(f"the batch stays {saved.batch_s:g} s; give --batch-duration {asked_batch_s:g} to change it")
    if settings.optimizer and settings.optimizer != saved.optimizer:
        rate = defaults.lr_for(schedule.batch_s, settings.optimizer)
        schedule = replace(schedule, optimizer=settings.optimizer, base_lr=rate, rewarm_from_s=position.audio_s)
        notes.append(
            f"switching from {saved.optimizer} to {settings.optimizer}, over {_REWARM_UPDATES} updates of warm-up"
        )
    if settings.base_lr and settings.base_lr != saved.given_base_lr:
        schedule = replace(schedule, base_lr=settings.base_lr, given_base_lr=settings.base_lr)
    if schedule.base_lr != saved.base_lr:
        notes.append(f"the learning rate changes from {saved.base_lr:.3g} to {schedule.base_lr:.3g}")
    if settings.num_epochs or settings.num_updates:
        schedule = replace(schedule, num_epochs=settings.num_epochs, num_updates=settings.num_updates)
    if schedule.optimizer == "rubik":
        schedule = _annealed_to_end(schedule, saved, position, notes)
    if (total_updates := schedule.total_updates(position)) > 2 * saved.planned_updates:
        schedule = replace(schedule, planned_updates=total_updates)
        end_share = schedule.lr(schedule.total_s(position)) / schedule.base_lr
        if end_share < _LOW_END_RATE_SHARE and schedule.optimizer != "rubik":
            notes.append(
                f"warning: the learning rate's decay was fixed for a shorter run, and ends at {end_share:.1%} of it; "
                "for a new schedule, give these weights as --init with another --exp-dir"
            )
    return schedule, notes


def _annealed_to_end(schedule: Schedule, saved: Schedule, position: SamplerState, notes: list[str]) -> Schedule:
    """Rubik's rate falls to almost nothing, so its schedule must end with the run, wherever that now is."""
    if all(getattr(schedule, name) == getattr(saved, name) for name in _SETS_RUBIKS_END):
        return schedule
    schedule = replace(schedule, anneal_s=schedule.total_s(position))
    if saved.optimizer == "rubik" and schedule.anneal_s > saved.anneal_s + schedule.real_batch_s:
        notes.append(f"the rate's decay now spans the longer run, after {_REWARM_UPDATES} updates of warm-up")
        return replace(schedule, rewarm_from_s=position.audio_s)
    return schedule


def choose_batcher(
    settings: TrainingSettings, defaults: ScheduleDefaults, schedule: Schedule, world_size: int
) -> MicroBatcher:
    accum_grad = settings.accum_grad or 1
    if isinstance(settings.max_duration, float | int):
        cap_s = float(settings.max_duration)
    elif settings.accum_grad and settings.batch_duration:
        cap_s = schedule.batch_s / (accum_grad * world_size)
    else:
        cap_s = defaults.max_duration_s
    return MicroBatcher(cap_s, world_size, accum_grad, settings.quadratic_duration)


def _asked_batch_s(settings: TrainingSettings, defaults: ScheduleDefaults, world_size: int) -> float | None:
    if not settings.accum_grad or (settings.batch_duration and not settings.max_duration):
        return settings.batch_duration
    cap_s = float(settings.max_duration or defaults.max_duration_s)
    product_s = settings.accum_grad * cap_s * world_size
    if settings.batch_duration and not math.isclose(settings.batch_duration, product_s):
        raise UserError(
            f"--batch-duration {settings.batch_duration:g} contradicts --accum-grad {settings.accum_grad} x "
            f"--max-duration {cap_s:g} x {format_count(world_size, 'rank')} = {product_s:g} s",
            "Drop --accum-grad to keep --batch-duration, or the other way round",
        )
    return product_s
