"""`python -m finetune.train`."""

from typing import Any

from finetune.settings import FinetuneSettings
from zipcore.cli import Command
from zipcore.training.icefall import ignored_flags
from zipcore.training.result import describe_result


def run(settings: FinetuneSettings) -> dict[str, Any]:
    from finetune.training.task import FinetuneTask
    from zipcore.training.command import train

    return train(FinetuneTask.stage, settings, FinetuneTask)


COMMAND = Command(FinetuneSettings, run, describe_result, ignored_flags(FinetuneSettings))

if __name__ == "__main__":
    COMMAND.main()
