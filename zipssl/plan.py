"""`zipssl plan [pretrain|finetune] FLAGS`: the account of a training command, without the training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from finetune.settings import FinetuneSettings
from finetune.train import COMMAND as FINETUNE
from pretraining.settings import PretrainSettings
from pretraining.train import COMMAND as PRETRAIN
from zipcore.settings import flag_names

_STAGES = {"pretrain": PRETRAIN, "ssl.pretrain": PRETRAIN, "finetune": FINETUNE, "finetune.train": FINETUNE}


def _plan(settings: PretrainSettings | FinetuneSettings) -> dict[str, Any]:
    from finetune.training.task import FinetuneTask
    from pretraining.task import PretrainTask
    from zipcore.training.command import plan

    task = PretrainTask if isinstance(settings, PretrainSettings) else FinetuneTask
    return plan(task.stage, settings, task)


def _describe(figures: dict[str, Any]) -> str:
    from zipcore.training.account import describe_account

    return f"stage: {figures['stage']}\n{describe_account(figures)}"


class PlanCommand:
    """Takes the flags of whichever stage is named; else of pretraining, unless one is fine-tuning's alone."""

    def main(self, argv: Sequence[str], prog: str) -> None:
        words = list(argv)
        if words and words[0] in _STAGES:
            stage = _STAGES[words.pop(0)]
        else:
            only_finetuning = flag_names(FinetuneSettings) - flag_names(PretrainSettings) - {"--enable-musan"}
            stage = FINETUNE if only_finetuning & {word.partition("=")[0] for word in words} else PRETRAIN
        replace(stage, run=_plan, describe=_describe).main(words, f"{prog} [pretrain|finetune]")


COMMAND = PlanCommand()
