"""`python -m ssl.pretrain`."""

from typing import Any

from pretraining.settings import PretrainSettings
from zipcore.cli import Command
from zipcore.training.icefall import ignored_flags
from zipcore.training.result import describe_result


def run(settings: PretrainSettings) -> dict[str, Any]:
    from pretraining.task import PretrainTask
    from zipcore.training.command import train

    return train(PretrainTask.stage, settings, PretrainTask)


COMMAND = Command(PretrainSettings, run, describe_result, ignored_flags(PretrainSettings))

if __name__ == "__main__":
    COMMAND.main()
