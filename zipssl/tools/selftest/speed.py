"""How fast the model pretrains on preloaded batches, and how fast the loader makes batches from FLAC."""

import statistics
import time

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.loader import PendingBatches
from zipssl.data.sampler import PlannedUpdate, Sampler, SamplerState
from zipssl.processes import tune_for_training
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckFailed, Figures
from zipssl.tools.selftest.runs import new_run, open_loader, open_trainer, preloaded, train
from zipssl.train.loop import Trainer
from zipssl.train.setup import Run

_SHARE_S = {"cuda": 600, "cpu": 40}  # each rank's share of an update; `base` on eight GPUs has 600
_WARM_UP_UPDATES = 3
_TIMED_UPDATES = {"cuda": 20, "cpu": 5}
_LOADING_S = 2.0


def model_and_loader(context: CheckContext) -> Figures:
    tune_for_training()
    num_updates = _WARM_UP_UPDATES + _TIMED_UPDATES[context.device_type]
    # The run is stopped halfway, before any validation, and after its regularisers' schedules have settled.
    flags, rates = timing_flags(context, 2 * num_updates), []

    class TimedTrainer(Trainer):
        def update(self, update: PlannedUpdate, pending: PendingBatches) -> dict[str, float]:
            pending = preloaded(pending)
            if update.after.update >= num_updates:
                self._stop.set()
            self.ranks.barrier()
            started = time.perf_counter()
            totals = super().update(update, pending)
            context.synchronize()
            rates.append(int(update.sampled.lengths.sum()) / SAMPLE_RATE / (time.perf_counter() - started))
            return totals

    loading = _loader_speed(context, new_run(context, "pretrain", "speed", flags, "long"))
    run = new_run(context, "pretrain", "speed", f"{flags} --num-workers 0", "long")
    with open_trainer(context, run, TimedTrainer) as trainer:
        path = train(context, trainer)["path"]
    model = {"model": run.settings.model, "batch_s": run.settings.batch_duration, "path": path}
    return {**model, "model_audio_s_per_s": statistics.median(rates[_WARM_UP_UPDATES:]), **loading}


def timing_flags(context: CheckContext, num_updates: int) -> str:
    """The rate is low, so that so short a warm-up cannot make the run diverge."""
    model = context.settings.model or ("base" if context.device_type == "cuda" else "tiny")
    batch_s = _SHARE_S[context.device_type] * context.ranks.world_size
    return f"--model {model} --batch-duration {batch_s} --num-updates {num_updates} --save-every-n 1000 --base-lr 0.001"


def _loader_speed(context: CheckContext, run: Run) -> Figures:
    """Of this rank, while the others load too."""
    sampler = Sampler(run.task.datasets["train"], run.settings.seed, run.progress.schedule.batch_s)
    samples, updates = 0, sampler.updates(SamplerState())
    shares = ((None, run.batcher.for_rank(update.sampled, context.ranks.rank)) for update in updates)
    with open_loader(context, run) as (loader, num_workers):
        context.joined_ranks.barrier()
        started = time.perf_counter()
        for _, loaded in loader.prefetch("train", shares):
            for part, get_batch in loaded:
                for cut_id, reason in get_batch().skipped.items():
                    raise CheckFailed(f"the loader could not read cut {cut_id}: {reason}")
                samples += int(part.sampled.lengths.sum())
            if (elapsed_s := time.perf_counter() - started) > _LOADING_S:
                break
    return {"workers_per_rank": num_workers, "loader_audio_s_per_s": samples / SAMPLE_RATE / elapsed_s}
