"""The one training loop. Every rank runs it, and takes each decision from the same all-reduced numbers."""

import math
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from zipcore.devices import upload
from zipcore.keys import keyed_seed
from zipcore.messages import say
from zipcore.training.capacity import settle_caps
from zipcore.training.guards import HIGH_RATE_FACTOR, Divergence, health_window
from zipcore.training.hardware import Hardware
from zipcore.training.keeper import Keeper
from zipcore.training.learner import Learner
from zipcore.training.loader import Loaded, Loader
from zipcore.training.non_finite import Watch, find_culprit, hooked
from zipcore.training.planner import Update
from zipcore.training.ranks import Ranks
from zipcore.training.setup import Run
from zipcore.training.share import Outcome, ShareRunner
from zipcore.training.task import Step
from zipcore.training.tuning import check_tuned_path, use_compiled_path
from zipcore.training.validation import figures_of, keep_if_best, validate
from zipcore.zipformer.regularisers import Regularisation

CHECKSUM_INTERVAL = 100
_SAVE_EVERY_S = 600.0
# These ride behind the gradients and the task's sums, in the update's one all-reduce.
_FLAGS = ("cuts", "skipped_cuts", "has_news", "wants_stop", "wants_save")


class Log(Protocol):
    def rewind(self, update: int, metrics_bytes: int) -> list[dict[str, Any]]: ...

    def metrics(self, line: Mapping[str, float], total_updates: int, left_s: float) -> int: ...

    def event(self, kind: str, text: str, update: int, hours: float, **details: Any) -> None: ...

    def skipped(self, reasons: Mapping[str, str]) -> None: ...


class Trainer:
    def __init__(
        self, run: Run, ranks: Ranks, hardware: Hardware, loader: Loader, log: Log | None, stop: threading.Event
    ) -> None:
        self.run, self.ranks, self.hardware = run, ranks, hardware
        self._loader, self._log, self._stop = loader, log, stop
        model: Any = run.model
        if run.resumed is None and ranks.is_first:
            run.task.initialise(model)
        model.to(hardware.device)
        model.encoder.activation_checkpointing = run.settings.checkpoint_activations
        tail_size = len(run.task.sum_names) + len(_FLAGS)
        self.learner = Learner(model, run.state.schedule.optimizer, tail_size, hardware.compiles)
        self.runner = ShareRunner(run.task, model, self.learner.flat.grads, hardware, loader, run.layout, ranks.rank)
        if hardware.compiles:
            use_compiled_path(self.runner, self.learner)
        self._keeper = Keeper(run, self.learner, ranks)
        self._watch = Watch()
        self._saved_at = self._timed_at = time.monotonic()
        self._speed_from = (self._timed_at, run.state.position.audio_s)

    def train(self) -> dict[str, Any]:
        with ExitStack() as stack:
            stack.callback(self._keeper.flush)
            if self.run.settings.inf_check:  # first, so that the memory cap is found for the plain modules
                stack.enter_context(hooked(self.learner.model, self._watch))
            self._start()
            while True:
                try:
                    return self._finish() if self._run_updates() else self._result(finished=False)
                except Divergence as divergence:
                    self._recover(divergence)

    def _start(self) -> None:
        run = self.run
        is_new = run.resumed is None
        if run.resumed is None:
            for tensor in (self.learner.flat.values, *self.learner.model.buffers()):
                self.ranks.copy_from_first_(tensor)
        else:
            self.learner.restore(run.resumed)
            run.resumed = None
        if self._log:
            self._log.rewind(run.state.position.update, run.state.metrics_bytes)
            run.folder.discard_after(run.state.position.update)  # those are damaged or diverged
            run.folder.diverged_path.unlink(missing_ok=True)
        for kind, text in check_tuned_path(run, self.runner, self.learner, self.ranks):
            self._event(kind, text)
        notes = settle_caps(run, self.runner, self.ranks)
        if self._log:
            say("\n".join([f"the encoder takes its {self._path_name()} path", *notes]))
        if is_new:
            self._keeper.save(is_landmark=True)
        self._timed_at = time.monotonic()
        self._speed_from = (self._timed_at, run.state.position.audio_s)

    def _run_updates(self) -> bool:
        """Whether the run reached its end, rather than a request to stop."""
        state, planner = self.run.state, self.run.planner()
        shares = ((update, self.runner.share(update.draws)) for update in planner.updates(state.position))
        for update, loaded in self._loader.ahead("train", shares):
            totals = self.update(update, loaded)
            is_last = planner.is_finished(state.position)
            self._keep_house(is_last, must_save=is_last or bool(totals["wants_stop"] or totals["wants_save"]))
            if totals["wants_stop"] and not is_last:
                return False
        return True

    def update(self, update: Update, loaded: Loaded) -> dict[str, float]:
        state, settings, task = self.run.state, self.run.settings, self.run.task
        scale = state.loss_scale.value if self.hardware.precision == "fp16" else 1.0
        step, seed = self._step(scale), keyed_seed(settings.seed, "model", state.position.update)
        outcome = self.runner.run("train", loaded, step, scale, seed)
        totals, norms = self._reduce(outcome, scale)
        state.position = update.after
        if totals["has_news"]:
            self._share_news(outcome)
        state.health.after_loading(totals["cuts"], totals["skipped_cuts"], str(self.run.folder.skipped_path))

        if not all(map(math.isfinite, [totals["loss"], *norms])):
            self._skip(find_culprit(self.runner, outcome, step, scale, seed), math.isfinite(totals["loss"]))
        elif totals["frames"]:
            self._apply(totals, norms, step.hold_encoder)
            self._judge(task.loss_over_guessing(totals), step.hold_encoder)
        return totals

    def _skip(self, culprit: str | None, loss_is_finite: bool) -> None:
        state = self.run.state
        blame = "; ".join(f"on rank {rank}, {text}" for rank, text in enumerate(self.ranks.gather(culprit)) if text)
        text = f"update {state.position.update} is not finite, and is skipped: "
        text += blame or "it did not happen when tried again, which points to the hardware"
        if self.hardware.precision == "fp16" and loss_is_finite:
            state.loss_scale.shrink()
            self._event("skipped_update", f"{text}; the fp16 loss scale is now {state.loss_scale.value:g}")
            state.health.after_overflow(state.loss_scale.value)
        else:
            self._event("skipped_update", text)
            state.health.after_non_finite()

    def _judge(self, loss_over_guessing: float, hold_encoder: bool) -> None:
        state, recipe = self.run.state, self.run.task.recipe
        update, planned = state.position.update, state.schedule.planned_updates
        default_lr = recipe.rate_for(state.schedule.batch_s, state.schedule.optimizer)
        rate_is_high = not hold_encoder and self._lr() * recipe.encoder_lr_scale > HIGH_RATE_FACTOR * default_lr
        state.health.after_update(update, loss_over_guessing, health_window(planned), rate_is_high)
        if update == min(max(planned // 2, 200), 10_000) and not state.health.has_learnt:
            self._event(
                "not_learning",
                f"after {update} updates the model does no better than guessing; check that the labels or "
                "transcripts belong to the audio, and try a lower --base-lr or a longer run",
            )

    def _step(self, scale: float) -> Step:
        schedule, audio_s = self.run.state.schedule, self.run.state.position.audio_s
        clock = audio_s / schedule.regulariser_tick_s
        regularisation = Regularisation(clock, 0, scale) if self.run.settings.regularisers else None
        return Step(regularisation, schedule.loss_warmup(audio_s), audio_s < schedule.hold_s)

    def _lr(self) -> float:
        return self.run.state.schedule.lr(self.run.state.position.audio_s)

    def _reduce(self, outcome: Outcome, scale: float) -> tuple[dict[str, float], list[float]]:
        """The update's sums and flags, and the gradients' norms. Reading them is its one wait for the device."""
        flat, names = self.learner.flat, self.run.task.sum_names
        if self._watch.first:
            outcome.warnings.append(f"--inf-check: on rank {self.ranks.rank}, {self._watch.first} is not finite")
            self._watch.first = None
        flags = (
            sum(len(batch.cut_ids) for _, batch, _ in outcome.done) + len(outcome.skipped),
            len(outcome.skipped),
            bool(outcome.skipped or outcome.warnings),
            self._stop.is_set(),
            time.monotonic() - self._saved_at > _SAVE_EVERY_S,
        )
        flat.tail[: len(names)] = outcome.sums
        flat.tail[len(names) :] = upload(torch.tensor(flags, dtype=torch.float32), self.hardware.device)
        self.ranks.sum_(flat.message)
        if self.run.settings.loss_reduction == "mean":
            flat.grads.div_(scale * flat.tail[names.index("frames")].clamp(min=1))
        elif scale != 1:
            flat.grads.div_(scale)
        keys = (*names, *_FLAGS)
        numbers = torch.cat([flat.tail, self.learner.measure()]).tolist()
        return dict(zip(keys, numbers, strict=False)), numbers[len(keys) :]

    def _apply(self, totals: dict[str, float], norms: list[float], hold_encoder: bool) -> None:
        state, lr = self.run.state, self._lr()
        self.learner.step(lr, None if hold_encoder else lr * self.run.task.recipe.encoder_lr_scale, norms)
        if self.hardware.precision == "fp16":
            state.loss_scale.grow()
        if self._is_time_to_average():
            self.learner.add_to_average(state.num_averaged)
            state.num_averaged += 1
        for name in self.run.task.sum_names:
            state.unlogged_sums[name] = state.unlogged_sums.get(name, 0.0) + totals[name]

    def _is_time_to_average(self) -> bool:
        period = self.run.settings.average_period or self.run.state.schedule.interval(500, at_most=200)
        return self.run.state.position.update % period == 0

    def _share_news(self, outcome: Outcome) -> None:
        news = self.ranks.gather((outcome.skipped, outcome.warnings, self.runner.lowered_cap_s))
        self.run.state.caps.lowered_s = [cap_s for _, _, cap_s in news]
        for skipped, warnings, _ in news:
            for text in warnings:
                self._event("notice", text)
            if self._log:
                self._log.skipped(skipped)

    def _event(self, kind: str, text: str) -> None:
        if self._log:
            self._log.event(kind, text, self.run.state.position.update, self.run.state.position.audio_s / 3600)

    def _keep_house(self, is_last: bool, must_save: bool) -> None:
        state, settings = self.run.state, self.run.settings
        update, schedule = state.position.update, state.schedule
        now = time.monotonic()
        state.training_s += now - self._timed_at
        self._timed_at = now
        validates = is_last or update % (settings.valid_interval or schedule.interval(5, at_most=3000)) == 0
        valid = self._validate() if validates else {}
        if warning := keep_if_best(self.run, self._keeper, valid):
            self._event("validation_worse", warning)
        if validates or update % (settings.log_interval or schedule.interval(100, at_most=50)) == 0:
            self._log_metrics(valid)
        self._keeper.check()
        is_landmark = update % (settings.save_every_n or schedule.save_interval) == 0
        if is_landmark or must_save:
            self._keeper.save(is_landmark)
            self._saved_at = time.monotonic()
        elif update % CHECKSUM_INTERVAL == 0:
            self.ranks.check_same_weights(self.learner.flat.values, update)

    def _log_metrics(self, valid: dict[str, float]) -> None:
        state = self.run.state
        position, schedule = state.position, state.schedule
        sums, state.unlogged_sums = state.unlogged_sums, {}
        if not self._log:
            return
        since, audio_before_s = self._speed_from
        self._speed_from = (self._timed_at, position.audio_s)
        line = {
            "update": position.update,
            "epoch": position.epoch + bool(position.offset),
            "hours": position.audio_s / 3600,
            **(figures_of(self.run.task, sums) or {"loss": math.nan}),
            "lr": self._lr(),
            "audio_s_per_s": (position.audio_s - audio_before_s) / max(self._timed_at - since, 1e-9),
            **({"loss_scale": state.loss_scale.value} if self.hardware.precision == "fp16" else {}),
            **valid,
        }
        left_s = (schedule.total_s(position) - position.audio_s) * state.training_s / position.audio_s
        state.metrics_bytes = self._log.metrics(line, schedule.total_updates(position), left_s)

    def _validate(self) -> dict[str, float]:
        figures, outcome = validate(self.run.task, self.runner, self._loader, self.ranks, self.hardware.device)
        self._share_news(outcome)
        return figures

    def _recover(self, divergence: Divergence) -> None:
        failed_at, caps = self.run.state.position, self.run.state.caps
        text = self._keeper.roll_back(divergence)
        state = self.run.state
        state.caps = caps
        if self._log:
            abandoned = self._log.rewind(state.position.update, state.metrics_bytes)
            details = {"to_update": state.position.update, "to_hours": state.position.audio_s / 3600}
            self._log.event(
                "rollback", text, failed_at.update, failed_at.audio_s / 3600, abandoned=abandoned, **details
            )
        self._keeper.save(is_landmark=True)
        self._speed_from = (time.monotonic(), state.position.audio_s)

    def _finish(self) -> dict[str, Any]:
        with ExitStack() as stack:
            if self.run.settings.use_averaged_model and self.run.state.num_averaged:
                if not self._is_time_to_average():  # the last weights always count
                    self.learner.add_to_average(self.run.state.num_averaged)
                stack.enter_context(self.learner.averaged())
            result = self._result(finished=True) | self._validate()
            self._keeper.save_weights(self.run.folder.final_path, result=result)
        return result

    def _path_name(self) -> str:
        return str(self.learner.model.get_submodule("encoder").path_name)

    def _result(self, finished: bool) -> dict[str, Any]:
        state, folder = self.run.state, self.run.folder
        return {
            "finished": finished,
            "checkpoint": str(folder.final_path if finished else folder.checkpoint_path(state.position.update)),
            "updates": state.position.update,
            "hours": state.position.audio_s / 3600,
            "base_lr": state.schedule.base_lr,
            "rollbacks": len(state.recoveries),
            "path": self._path_name(),
            "training_s": state.training_s,
            "audio_s_per_s": state.position.audio_s / max(state.training_s, 1e-9),
        }
