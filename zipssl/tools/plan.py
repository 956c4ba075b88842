"""`zipssl plan [pretrain|finetune] FLAGS`: what a training command would do, without the training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from zipssl.command import Command
from zipssl.config import flag_names
from zipssl.tools.stages import find_training_command
from zipssl.train.settings import StageSettings

if TYPE_CHECKING:
    from zipssl.train.plan import Plan

_STAGES = {"pretrain": "pretrain", "ssl.pretrain": "pretrain", "finetune": "finetune", "finetune.train": "finetune"}


class PlanCommand:
    """Takes the flags of the named stage. With no name it plans pretraining, unless a flag is only fine-tuning's."""

    def main(self, argv: Sequence[str], prog: str) -> None:
        words = list(argv)
        stage = find_training_command(_STAGES[words.pop(0)] if words and words[0] in _STAGES else _guess_stage(words))

        def run(settings: StageSettings) -> "Plan":
            from zipssl.train.plan import plan_stage

            return plan_stage(stage.stage, settings, stage.import_task())

        Command(stage.settings_class, run, _describe, stage.ignored_flags).main(words, f"{prog} [pretrain|finetune]")


def _guess_stage(words: Sequence[str]) -> str:
    pretrain, finetune = (flag_names(find_training_command(name).settings_class) for name in ("pretrain", "finetune"))
    only_finetuning = finetune - pretrain - {"--enable-musan"}  # icefall's pretraining takes that one too
    return "finetune" if only_finetuning & {word.partition("=")[0] for word in words} else "pretrain"


def _describe(plan: "Plan") -> str:
    from zipssl.train.plan import describe_plan

    return f"stage: {plan['stage']}\n{describe_plan(plan)}"


COMMAND = PlanCommand()
