"""The one training loop. Every rank runs it, and takes each decision from the same all-reduced numbers."""

import math
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict
from typing import cast

import torch

from zipssl.checkpoint import Checkpoint
from zipssl.data.loader import Loader, PendingBatches
from zipssl.data.sampler import PlannedUpdate
from zipssl.devices import upload
from zipssl.errors import StorageError
from zipssl.messages import say
from zipssl.models.registry import config_to_dict
from zipssl.models.regularisers import Regularisation
from zipssl.rng import keyed_seed
from zipssl.train.checkpointing import CheckpointManager
from zipssl.train.distributed import RankGroup
from zipssl.train.divergence import HIGH_RATE_FACTOR, DivergenceError, median_window
from zipssl.train.fast_path import check_fast_path
from zipssl.train.hardware import Hardware
from zipssl.train.inf_check import InfCheckHook, hooked, locate_non_finite
from zipssl.train.memory import choose_caps
from zipssl.train.metrics import MetricsLogger
from zipssl.train.result import TrainResult
from zipssl.train.rollback import roll_back
from zipssl.train.setup import Run
from zipssl.train.state import TrainState
from zipssl.train.step import GradAccumulator, StepResult
from zipssl.train.task import StepContext
from zipssl.train.validation import mean_metrics, validate

CHECKSUM_INTERVAL = 100
_SAVE_EVERY_S = 600.0
_WORSE_BY, _WORSE_BY_NATS = 1.1, 0.005  # a validation loss this far above the best gets a warning
# Each rank's status, which is all-reduced in one buffer with the gradients and the task's sums.
_STATUS_NAMES = ("cuts", "skipped_cuts", "has_warnings", "wants_stop", "wants_save", "lacks_storage")


class Trainer:
    """Only the first rank has a `log`."""

    def __init__(
        self,
        run: Run,
        ranks: RankGroup,
        hardware: Hardware,
        loader: Loader,
        log: MetricsLogger | None,
        stop: threading.Event,
    ) -> None:
        self.run, self.ranks, self.hardware, self.progress = run, ranks, hardware, run.progress
        self._log, self._stop = log, stop
        task, model = run.task, run.model
        if run.resumed is None and ranks.is_first:
            task.initialise(model)
        model.to(hardware.device)
        model.encoder.activation_checkpointing = run.settings.checkpoint_activations
        tail_size = len(task.sum_names) + len(_STATUS_NAMES)
        is_trained = run.identity.init_checksum is not None
        self.state = TrainState(model, run.progress, tail_size, hardware.compiles, hardware.dtype, is_trained)
        if hardware.compiles:
            model.encoder.compile_layers(self.state.flat.values, self.state.flat.grads, hardware.dtype)
        self.accumulator = GradAccumulator(
            task, model, self.state.flat.grads, hardware, loader, run.batcher, ranks.rank
        )
        header = Checkpoint(run.exp_dir.stage, {}, config_to_dict(task.encoder_config), task.record, 0, run.flags)
        self.checkpoints = CheckpointManager(
            run.exp_dir, self.state, ranks, header, run.identity, asdict(task.preset), run.settings.keep_last_k
        )
        self._inf_check = InfCheckHook()
        self._saved_at = self._timed_at = time.monotonic()
        self._speed_from = (self._timed_at, self.progress.position.audio_s)

    def train(self) -> TrainResult:
        with ExitStack() as stack:
            stack.callback(self.checkpoints.flush)
            if self.run.settings.inf_check:  # before `_start`, so that the memory cap is found for the plain modules
                stack.enter_context(hooked(self.state.model, self._inf_check))
            self._start()
            while True:
                try:
                    return self._finish() if self._run_updates() else self._result(finished=False)
                except DivergenceError as divergence:
                    self._recover(divergence)

    def _start(self) -> None:
        run, update = self.run, self.progress.position.update
        is_new = run.resumed is None
        if run.resumed is None:
            for tensor in (self.state.flat.values, *self.state.model.buffers()):
                self.ranks.broadcast_(tensor)
        else:
            self.state.restore_tensors(run.resumed)
            run.resumed = None
        if self._log:
            self._log.rewind(update, self.progress.metrics_bytes)
            run.exp_dir.discard_after(update)  # any later checkpoint is damaged or diverged
            run.exp_dir.diverged_path.unlink(missing_ok=True)
        for kind, text in check_fast_path(run, self.accumulator, self.state, self.ranks):
            self._event(kind, text)
        notes = choose_caps(run, self.accumulator, self.ranks)
        if self._log:
            say("\n".join([f"the encoder takes its {self.state.model.encoder.path_name} path", *notes]))
        if is_new:
            self.checkpoints.save(is_rollback_point=True)
        self._timed_at = time.monotonic()
        self._speed_from = (self._timed_at, self.progress.position.audio_s)

    def _run_updates(self) -> bool:
        """Whether the run reached its end, rather than a request to stop."""
        sampler, accumulator = self.run.sampler(), self.accumulator
        planned = ((each, accumulator.micro_batches(each.sampled)) for each in sampler.updates(self.progress.position))
        for update, pending in accumulator.loader.prefetch("train", planned):
            totals = self.update(update, pending)
            is_last = sampler.is_finished(self.progress.position)
            self._after_update(is_last, must_save=is_last or bool(totals["wants_stop"] or totals["wants_save"]))
            if totals["wants_stop"] and not is_last:
                return False
        return True

    def update(self, update: PlannedUpdate, pending: PendingBatches) -> dict[str, float]:
        progress = self.progress
        scale = progress.scaler.value if self.hardware.precision == "fp16" else 1.0
        step, seed = self._step_context(scale), keyed_seed(self.run.settings.seed, "model", progress.position.update)
        result = self.accumulator.run("train", pending, step, scale, seed)
        totals, norms = self._all_reduce(result, scale)
        if totals["lacks_storage"]:
            self._stop_if_storage_is_lost(saves=True)
        progress.position = update.after
        if totals["has_warnings"]:
            self._gather_warnings(result)
        progress.monitor.after_loading(totals["cuts"], totals["skipped_cuts"], self.run.exp_dir.skipped_path)

        if not all(map(math.isfinite, [totals["loss"], *norms])):
            self._skip_update(locate_non_finite(self.accumulator, result, step, scale, seed), totals["loss"])
        elif totals["frames"]:
            self._optimizer_step(totals, norms, step.freeze_encoder)
            self._check_divergence(self.run.task.loss_over_guessing(totals), step.freeze_encoder)
        return totals

    def _stop_if_storage_is_lost(self, saves: bool) -> None:
        """Whatever was computed without the audio is dropped, so a resume goes on as if nothing had happened."""
        failure = self.accumulator.loader.failure
        failures = [each for each in self.ranks.gather((failure.cause, failure.remedy) if failure else None) if each]
        if not failures:
            return
        if saves:
            self.checkpoints.save(is_rollback_point=False)
        self.checkpoints.flush()
        self.ranks.barrier()  # The launcher kills every rank at the first error.
        cause, remedy = failures[0]
        raise StorageError(f"{cause.rstrip('.')}; the run is saved at update {self.progress.position.update}", remedy)

    def _step_context(self, scale: float) -> StepContext:
        schedule, audio_s = self.progress.schedule, self.progress.position.audio_s
        clock = self.run.task.first_clock + audio_s / schedule.regulariser_tick_s
        regularisation = Regularisation(clock, 0, scale) if self.run.settings.regularisers else None
        return StepContext(regularisation, schedule.loss_warmup(audio_s), audio_s < schedule.freeze_s)

    def _all_reduce(self, result: StepResult, scale: float) -> tuple[dict[str, float], list[float]]:
        """The update's sums and status, and the gradients' norms. Only this waits for the device."""
        flat, names = self.state.flat, self.run.task.sum_names
        if self._inf_check.first:
            result.warnings.append(f"--inf-check: on rank {self.ranks.rank}, {self._inf_check.first} is not finite")
            self._inf_check.first = None
        status = (
            sum(len(batch.cut_ids) for _, batch, _ in result.done) + len(result.skipped),
            len(result.skipped),
            bool(result.skipped or result.warnings),
            self._stop.is_set(),
            time.monotonic() - self._saved_at > _SAVE_EVERY_S,
            self.accumulator.loader.failure is not None,
        )
        flat.tail[: len(names)] = result.sums
        flat.tail[len(names) :] = upload(torch.tensor(status, dtype=torch.float32), self.hardware.device)
        self.ranks.all_reduce_(flat.grads_and_tail)
        if self.run.settings.loss_reduction == "mean":
            flat.grads.div_(scale * flat.tail[names.index("frames")].clamp(min=1))
        elif scale != 1:
            flat.grads.div_(scale)
        if self.run.settings.regularisers:
            self.state.model.encoder.constrain_grads()
        keys = (*names, *_STATUS_NAMES)
        numbers = torch.cat([flat.tail, self.state.grad_norms()]).tolist()
        return dict(zip(keys, numbers, strict=False)), numbers[len(keys) :]

    def _optimizer_step(self, totals: dict[str, float], norms: list[float], freeze_encoder: bool) -> None:
        progress, lr = self.progress, self.state.lr
        self.state.step(lr, None if freeze_encoder else lr * self.run.task.defaults.encoder_lr_scale, norms)
        if self.hardware.precision == "fp16":
            progress.scaler.grow()
        if self._is_time_to_average():
            self.state.add_to_average()
        for name in self.run.task.sum_names:
            progress.unlogged_sums[name] = progress.unlogged_sums.get(name, 0.0) + totals[name]

    def _is_time_to_average(self) -> bool:
        period = self.run.settings.average_period or self.progress.schedule.interval(500, at_most=200)
        return self.progress.position.update % period == 0

    def _skip_update(self, origin: str | None, loss: float) -> None:
        progress = self.progress
        origins = "; ".join(f"on rank {rank}, {text}" for rank, text in enumerate(self.ranks.gather(origin)) if text)
        text = f"update {progress.position.update} is not finite, and is skipped: "
        text += origins or "it did not happen when tried again, which points to the hardware"
        if self.hardware.precision == "fp16" and math.isfinite(loss):
            progress.scaler.shrink()
            self._event("skipped_update", f"{text}; the fp16 loss scale is now {progress.scaler.value:g}")
            progress.monitor.after_overflow(progress.scaler.value)
        else:
            self._event("skipped_update", text)
            progress.monitor.after_non_finite()

    def _check_divergence(self, loss_over_guessing: float, freeze_encoder: bool) -> None:
        update, planned = self.progress.position.update, self.progress.schedule.planned_updates
        encoder_lr = 0.0 if freeze_encoder else self.state.lr * self.run.task.defaults.encoder_lr_scale
        rate_is_high = encoder_lr > HIGH_RATE_FACTOR * self.run.default_lr
        self.progress.monitor.after_update(update, loss_over_guessing, median_window(planned), rate_is_high)
        if update == min(max(planned // 2, 200), 10_000) and not self.progress.monitor.has_learnt:
            self._event(
                "not_learning",
                f"after {update} updates the model does no better than guessing; check that the labels or "
                "transcripts belong to the audio, and try a lower --base-lr or a longer run",
            )

    def _gather_warnings(self, result: StepResult) -> None:
        reports = self.ranks.gather((result.skipped, result.warnings, self.accumulator.lowered_cap_s))
        self.progress.caps.lowered_s = [cap_s for _, _, cap_s in reports]
        for skipped, warnings, _ in reports:
            for text in warnings:
                self._event("notice", text)
            if self._log:
                self._log.skipped(skipped)

    def _event(self, kind: str, text: str) -> None:
        if self._log:
            self._log.event(kind, text, self.progress.position)

    def _after_update(self, is_last: bool, must_save: bool) -> None:
        """Validate, log and save, as each falls due."""
        settings, schedule, update = self.run.settings, self.progress.schedule, self.progress.position.update
        now = time.monotonic()
        self.progress.training_s += now - self._timed_at
        self._timed_at = now
        validates = is_last or update % (settings.valid_interval or schedule.valid_interval) == 0
        valid = self._validate() if validates else {}
        if valid:
            self._keep_if_best(valid)
        if validates or update % (settings.log_interval or schedule.interval(100, at_most=50)) == 0:
            self._log_metrics(valid)
        self.checkpoints.raise_write_error()
        is_periodic = update % (settings.save_every_n or schedule.save_interval) == 0
        if is_periodic or must_save:
            self.checkpoints.save(is_rollback_point=is_periodic)
            self._saved_at = time.monotonic()
        elif update % CHECKSUM_INTERVAL == 0:
            self.ranks.check_same_weights(self.state.flat.values, update)

    def _validate(self, is_final: bool = False) -> dict[str, float]:
        metrics, result = validate(self.accumulator, self.ranks)
        self._stop_if_storage_is_lost(saves=not is_final)  # The final weights are an average, and no state to resume.
        self._gather_warnings(result)
        return metrics

    def _keep_if_best(self, valid: dict[str, float]) -> None:
        """By WER plus CER if the task gives them, and then by the loss."""
        loss, errors = valid["valid_loss"], valid.get("valid_wer", 0.0) + valid.get("valid_cer", 0.0)
        best, path = self.progress.best_valid, self.run.exp_dir.best_path
        if math.isfinite(loss) and (best is None or (errors, loss) <= (best.get("errors", errors), best["loss"])):
            self.progress.best_valid = {"loss": loss, "errors": errors, "update": self.progress.position.update}
            self.checkpoints.save_weights(path)
        elif best and not loss <= _WORSE_BY * best["loss"] + _WORSE_BY_NATS:
            text = f"the validation loss is {loss:.3f}, up from {best['loss']:.3f} at update {best['update']}"
            self._event("validation_worse", f"{text}; the best checkpoint is {path}")

    def _log_metrics(self, valid: dict[str, float]) -> None:
        progress, position, schedule = self.progress, self.progress.position, self.progress.schedule
        sums, progress.unlogged_sums = progress.unlogged_sums, {}
        if not self._log:
            return
        since, audio_before_s = self._speed_from
        self._speed_from = (self._timed_at, position.audio_s)
        line = {
            "update": position.update,
            "epoch": position.epoch + bool(position.offset),
            "hours": position.audio_s / 3600,
            **self.run.hours_drawn(),
            **(mean_metrics(self.run.task, sums) or {"loss": math.nan}),
            "lr": self.state.lr,
            "audio_s_per_s": (position.audio_s - audio_before_s) / max(self._timed_at - since, 1e-9),
            **({"loss_scale": progress.scaler.value} if self.hardware.precision == "fp16" else {}),
            **valid,
        }
        left_s = (schedule.total_s(position) - position.audio_s) * progress.training_s / position.audio_s
        progress.metrics_bytes = self._log.metrics(line, schedule.total_updates(position), left_s)

    def _recover(self, divergence: DivergenceError) -> None:
        failed_at = self.progress.position
        self.checkpoints.flush()
        text = roll_back(self.run, self.state, self.ranks, divergence)
        position = self.progress.position
        if self._log:
            abandoned = self._log.rewind(position.update, self.progress.metrics_bytes)
            details = {"abandoned": abandoned, "to_update": position.update, "to_hours": position.audio_s / 3600}
            self._log.event("rollback", text, failed_at, **details)
        self.checkpoints.save(is_rollback_point=True)
        self._speed_from = (time.monotonic(), position.audio_s)

    def _finish(self) -> TrainResult:
        if self.run.settings.use_averaged_model and self.progress.num_averaged:
            if not self._is_time_to_average():  # the last weights always count
                self.state.add_to_average()
            self.state.take_average()
        result = cast(TrainResult, {**self._result(finished=True), **self._validate(is_final=True)})
        self.checkpoints.save_weights(self.run.exp_dir.final_path, result)
        return result

    def _result(self, finished: bool) -> TrainResult:
        progress, position, exp_dir = self.progress, self.progress.position, self.run.exp_dir
        return {
            "finished": finished,
            "checkpoint": str(exp_dir.final_path if finished else exp_dir.checkpoint_path(position.update)),
            "updates": position.update,
            "hours": position.audio_s / 3600,
            "base_lr": progress.schedule.base_lr,
            "rollbacks": len(progress.rollbacks),
            "path": self.state.model.encoder.path_name,
            "training_s": progress.training_s,
            "audio_s_per_s": position.audio_s / max(progress.training_s, 1e-9),
        }
