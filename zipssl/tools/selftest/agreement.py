"""The tuned path against the plain one, through a real task."""

import math

from zipssl.data.sampler import SamplerState
from zipssl.tools.selftest.context import Context
from zipssl.tools.selftest.outcome import Failed, Figures, Skipped
from zipssl.tools.selftest.runs import HEADS, SMALL_MODEL, new_run, open_trainer
from zipssl.train.parity import compare_with_plain


def tuned_against_plain(context: Context, frontend: str, head: str) -> Figures:
    if not context.has_tuned_path:
        raise Skipped("with --compile 0 a GPU has only the plain path")
    stage, head_flags = ("finetune", f"--use-ctc 0 {HEADS[head]}") if head in HEADS else ("pretrain", "")
    flags = f"{SMALL_MODEL} --frontend {frontend} {head_flags} --batch-duration 12 --max-duration 20 --num-workers 0"
    run = new_run(context, stage, f"agreement-{frontend}-{head}", flags)
    with open_trainer(context, run) as trainer:
        batch = run.task.datasets["train"].load(run.sampler().plan(SamplerState()).sampled)
        agreement = compare_with_plain(trainer.accumulator, batch)
    if agreement.fault:
        raise Failed(f"on the tuned path, {agreement.fault}")
    if not math.isfinite(agreement.output_error + agreement.gradient_error):
        raise Failed("the plain path's output or gradient is not finite")
    return {"output_error": agreement.output_error, "gradient_error": agreement.gradient_error}
