"""Scoring a run on dev, and keeping its best weights."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from zipcore.training.keeper import Keeper
from zipcore.training.loader import Loader
from zipcore.training.planner import Draws
from zipcore.training.ranks import Ranks
from zipcore.training.setup import Run
from zipcore.training.share import Outcome, ShareRunner
from zipcore.training.task import Step, Task

_WORSE_BY, _WORSE_BY_NATS = 1.1, 0.005


def figures_of(task: Task, sums: Mapping[str, float]) -> dict[str, float]:
    return {"loss": sums["loss"] / sums["frames"], **task.figures(sums)} if sums.get("frames") else {}


def validate(
    task: Task, runner: ShareRunner, loader: Loader, ranks: Ranks, device: torch.device
) -> tuple[dict[str, float], Outcome]:
    """The figures over all ranks, and what happened on this one."""
    source = task.items("dev")
    share = runner.share(Draws.of(source, np.arange(source.count(0))))
    whole = Outcome(torch.zeros(len(task.sum_names), device=device))
    for _, loaded in loader.ahead("dev", ((None, [part]) for part in share)):
        outcome = runner.run("dev", loaded, Step(), None, 0)
        whole.sums += outcome.sums
        whole.skipped |= outcome.skipped
        whole.warnings += outcome.warnings
    sums = dict(zip(task.sum_names, np.sum(ranks.gather(whole.sums.tolist()), axis=0).tolist(), strict=True))
    return {f"valid_{name}": value for name, value in figures_of(task, sums).items()}, whole


def keep_if_best(run: Run, keeper: Keeper, figures: Mapping[str, float]) -> str | None:
    """Returns a warning if the loss is clearly above the best."""
    loss, best = figures.get("valid_loss", math.nan), run.state.best_valid
    if math.isfinite(loss) and (best is None or loss <= best["loss"]):
        run.state.best_valid = {"loss": loss, "update": run.state.position.update}
        keeper.save_weights(run.folder.best_path)
    elif best and figures and not loss <= _WORSE_BY * best["loss"] + _WORSE_BY_NATS:
        return (
            f"the validation loss is {loss:.3f}, up from {best['loss']:.3f} at update {best['update']}; "
            f"the best checkpoint is {run.folder.best_path}"
        )
    return None
