"""Scoring a run on dev."""

from collections.abc import Mapping

import numpy as np

from zipssl.data.sampler import SampledItems
from zipssl.train.distributed import RankGroup
from zipssl.train.step import GradAccumulator, StepResult
from zipssl.train.task import LoopTask, StepContext


def mean_metrics(task: LoopTask, sums: Mapping[str, float]) -> dict[str, float]:
    return {"loss": sums["loss"] / sums["frames"], **task.metrics(sums)} if sums.get("frames") else {}


def validate(accumulator: GradAccumulator, ranks: RankGroup) -> tuple[dict[str, float], StepResult]:
    """The metrics over all ranks, and this rank's skipped cuts and warnings."""
    task = accumulator.task
    dev = task.datasets["dev"]
    parts = accumulator.micro_batches(SampledItems.of(dev, np.arange(dev.count(0))))
    total = StepResult(accumulator.grads.new_zeros(len(task.sum_names)))
    for _, pending in accumulator.loader.prefetch("dev", ((None, [part]) for part in parts)):
        result = accumulator.run("dev", pending, StepContext(), None, 0)
        total.sums += result.sums
        total.skipped |= result.skipped
        total.warnings += result.warnings
    sums = dict(zip(task.sum_names, np.sum(ranks.gather(total.sums.tolist()), axis=0).tolist(), strict=True))
    return {f"valid_{name}": value for name, value in mean_metrics(task, sums).items()}, total
