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
    """The metrics over all ranks, of all dev sets together and of each; and this rank's skipped cuts and warnings."""
    task = accumulator.task
    dev = task.datasets["dev"]
    named_items = dev.named_items()
    parts = (
        (index, [part])
        for index, items in enumerate(named_items.values())
        for part in accumulator.micro_batches(SampledItems.of(dev, items))
    )
    total = StepResult(accumulator.grads.new_zeros(len(named_items), len(task.sum_names)))
    for index, pending in accumulator.loader.prefetch("dev", parts):
        result = accumulator.run("dev", pending, StepContext(), None, 0)
        total.sums[index] += result.sums
        total.skipped |= result.skipped
        total.warnings += result.warnings
    by_set = np.sum(ranks.gather(total.sums.tolist()), axis=0)
    prefixed = {"": by_set.sum(axis=0)} | {
        f"{name}/": row for name, row in zip(named_items, by_set, strict=True) if name
    }
    return {
        f"valid_{prefix}{name}": value
        for prefix, row in prefixed.items()
        for name, value in mean_metrics(task, dict(zip(task.sum_names, row.tolist(), strict=True))).items()
    }, total
