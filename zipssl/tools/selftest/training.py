"""Checks that each task's fast path agrees with the plain one, and that it learns and resumes."""

import math
import statistics
from typing import cast

import torch

from zipssl.data.sampler import SamplerState
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckFailed, CheckSkipped, Figures
from zipssl.tools.selftest.runs import HEADS, new_run, open_trainer, small_model, train
from zipssl.train.metrics import METRICS_NAME, read_lines
from zipssl.train.parity import compare_with_plain
from zipssl.train.setup import Run

# Fine-tuning's flags are chosen so that the transducer learns in few updates.
_FLAGS = {
    "pretrain": "",
    "finetune": f"{' '.join(HEADS.values())} --ctc-loss-scale 0.3 "
    "--joiner-dim 256 --lm-scale 0 --base-lr 0.07 --lr-batches 1000 --lr-epochs 1000 "
    "--spectral-jitter 0 --mask-prob 0 --speed-perturb 0",
}
_BATCH_S, _LEAST_SHARE_S = {"pretrain": 20, "finetune": 12}, 10
_UPDATES = {"pretrain": 40, "finetune": 120}
_CORPUS = {"pretrain": "short", "finetune": "short-notes"}
_COMPARED_UPDATES = 5
_LOSS_LEFT, _HEADS_LOSS_LEFT = 0.5, 0.8  # the last loss over the first, at most; attention learns slowly
_SAVED_AT, _RESUMED_TO = 4, 8


def fast_path_agrees(context: CheckContext, frontend: str, head: str) -> Figures:
    if not context.has_fast_path:
        raise CheckSkipped("with --compile 0 a GPU has only the plain path")
    stage, head_flags = ("finetune", f"--use-ctc 0 {HEADS[head]}") if head in HEADS else ("pretrain", "")
    flags = f"{small_model(context)} --frontend {frontend} {head_flags} --batch-duration 12 --max-duration 20"
    run = new_run(context, stage, f"agreement-{frontend}-{head}", f"{flags} --num-workers 0")
    with open_trainer(context, run) as trainer:
        batch = run.task.datasets["train"].load(run.sampler().plan(SamplerState()).sampled)
        agreement = compare_with_plain(trainer.accumulator, batch)
    if agreement.fault:
        raise CheckFailed(f"on the fast path, {agreement.fault}")
    if not math.isfinite(agreement.output_error + agreement.gradient_error):
        raise CheckFailed("the plain path's output or gradient is not finite")
    return {"output_error": agreement.output_error, "gradient_error": agreement.gradient_error}


def _short_run(context: CheckContext, stage: str, name: str, flags: str) -> Run:
    """When compiling, the batch grows with the ranks, as a single utterance would take the plain path."""
    batch_s = max(_BATCH_S[stage], _LEAST_SHARE_S * context.ranks.world_size * context.hardware.compiles)
    flags = f"{small_model(context)} {_FLAGS[stage]} --batch-duration {batch_s} --max-duration 30 {flags}"
    return new_run(context, stage, name, flags, _CORPUS[stage])


def learning_run(context: CheckContext, stage: str) -> Run:
    # Rubik's rate falls to almost nothing within the run, so one as short as this needs a high one.
    rate = "--base-lr 0.1" if (stage, context.settings.optimizer) == ("pretrain", "rubik") else ""
    return _short_run(context, stage, stage, f"--num-updates {_UPDATES[stage]} --log-interval 1 {rate}")


def loss_falls(context: CheckContext, stage: str) -> Figures:
    run = learning_run(context, stage)
    with open_trainer(context, run) as trainer:
        result = train(context, trainer)
    if not context.ranks.is_first:
        return {}
    lines = [line for line in read_lines(run.exp_dir.path / METRICS_NAME) if line["loss"] is not None]
    # Each head's loss comes before the total, so that a failure names the head.
    for name in [*(name for name in run.task.sum_names if name.endswith("_loss") and name in lines[0]), "loss"]:
        losses = [cast(float, line[name]) for line in lines]
        first, last = statistics.mean(losses[:_COMPARED_UPDATES]), statistics.mean(losses[-_COMPARED_UPDATES:])
        if not last < (_LOSS_LEFT if name == "loss" else _HEADS_LOSS_LEFT) * first:
            raise CheckFailed(f"in {result['updates']} updates, {name} went only from {first:.3g} to {last:.3g}")
    return {"path": result["path"], "updates": result["updates"], "first_loss": first, "last_loss": last}


def resumes_exactly(context: CheckContext, stage: str) -> Figures:
    """A run resumed from its middle checkpoint must end with the same bits as the whole run."""
    if not context.shared_folder:
        raise CheckSkipped("every rank reads the checkpoint, and they share no folder; give --scratch-dir")
    flags = f"--num-updates {_RESUMED_TO} --save-every-n {_SAVED_AT} --deterministic 1"
    weights = []
    for start in (0, _SAVED_AT):
        run = _short_run(context, stage, f"resume-{stage}", flags)
        if (update := run.progress.position.update) != start:
            raise CheckFailed(f"the run resumed from update {update}, not {start}: {' '.join(run.notes)}")
        with open_trainer(context, run) as trainer:
            train(context, trainer)
            weights.append(trainer.state.flat.values.clone())
        if context.ranks.is_first:
            run.exp_dir.final_path.unlink()
            run.exp_dir.discard_after(_SAVED_AT)
    whole, resumed = weights
    if not torch.equal(whole, resumed):
        error = float((resumed - whole).norm() / whole.norm())
        raise CheckFailed(f"resumed at update {_SAVED_AT}, the weights are off by {error:.2g} at update {_RESUMED_TO}")
    return {"resumed_at": _SAVED_AT, "identical_at": _RESUMED_TO}
