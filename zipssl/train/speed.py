"""How fast a run will train, in audio seconds per second."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count, islice

import torch

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.loader import Loader
from zipssl.data.microbatches import MicroBatch
from zipssl.data.sampler import SamplerState
from zipssl.models.regularisers import Regularisation
from zipssl.processes import count_cores, tune_for_training
from zipssl.train.distributed import RankGroup
from zipssl.train.hardware import Hardware, best_precision
from zipssl.train.setup import Run
from zipssl.train.state import TrainState
from zipssl.train.step import GradAccumulator
from zipssl.train.task import StepContext

# Model arithmetic per second: a core's as measured, and a GPU's from k2SSL's published V100 hours.
_CORE_FLOPS, _GPU_FLOPS = {"bf16": 1.5e11, "fp32": 5e10}, 1.1e13
_OVERHEAD_FLOPS_PER_FRAME = 5e6  # what `tiny` spends outside its matrix products
_TRIALS_S, _LONGEST_TRIAL_S, _MAX_TRIALS = 3.0, 2.0, 8


def speed_from_arithmetic(run: Run, device_type: str, host_threads: int) -> float:
    config = run.task.encoder_config
    per_frame = config.flops_per_frame() + _OVERHEAD_FLOPS_PER_FRAME
    core_flops = _CORE_FLOPS["fp32" if run.settings.precision == "fp32" else best_precision("cpu")]
    flops = _GPU_FLOPS * run.batcher.world_size if device_type == "cuda" else core_flops * host_threads
    return flops / (3 * per_frame * config.input_spec.rate_hz)


def time_cpu_updates(run: Run, host_threads: int) -> float | None:
    """From a few seconds of real passes, after which the run's model is of no use. None if no audio can be read."""
    tune_for_training()
    hardware = Hardware(run.settings, "cpu", RankGroup(), host_threads)
    run.model.encoder.activation_checkpointing = run.settings.checkpoint_activations
    state, schedule = TrainState(run.model, run.progress, 0, dtype=hardware.dtype), run.progress.schedule
    halfway = schedule.total_s(run.progress.position) / 2 / schedule.regulariser_tick_s
    step = StepContext(Regularisation(halfway, 0) if run.settings.regularisers else None)
    audio_s, passes_s, optimizer_s = 0.0, 0.0, math.inf
    with closing(Loader(run.task.datasets, 0)) as loader:
        accumulator = GradAccumulator(run.task, run.model, state.flat.grads, hardware, loader, run.batcher, 0)
        for index, part in enumerate(islice(_trial_batches(run, host_threads), 1 + _MAX_TRIALS)):
            if not (batch := loader.request("train", part.sampled)()).arrays:
                continue
            accumulator.clear_grads()
            started = time.perf_counter()
            accumulator.forward_backward(part, batch, step, 1.0, index)
            passed = time.perf_counter()
            state.step(state.lr, state.lr, state.grad_norms().tolist())
            if math.isfinite(optimizer_s):  # the first pass only warms up
                audio_s, passes_s = audio_s + int(part.sampled.lengths.sum()) / SAMPLE_RATE, passes_s + passed - started
            optimizer_s = min(optimizer_s, time.perf_counter() - passed)
            if passes_s > _TRIALS_S:
                break
    ranks_at_once = max(1, min(run.batcher.world_size, count_cores() // torch.get_num_threads()))
    return 1 / (passes_s / audio_s / ranks_at_once + optimizer_s / schedule.real_batch_s) if audio_s else None


def _trial_batches(run: Run, host_threads: int) -> Iterator[MicroBatch]:
    """Each is from another seed's first update, as successive updates have one length."""
    cap_s = min(run.batcher.max_duration_s, _LONGEST_TRIAL_S * speed_from_arithmetic(run, "cpu", host_threads))
    batcher = replace(run.batcher, max_duration_s=cap_s)
    for seed in count():
        update = run.task.datasets["train"].sampler(seed, run.progress.schedule.batch_s).plan(SamplerState())
        yield batcher.for_rank(update.sampled, 0)[0]
