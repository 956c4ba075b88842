"""A training stage as a command. Torch is imported only when it runs, so `--help` is quick."""

import pkgutil
from typing import TYPE_CHECKING, TypeVar

from zipssl.command import Command
from zipssl.train.icefall_flags import ignored_flags
from zipssl.train.result import TrainResult, describe_result
from zipssl.train.settings import StageSettings

if TYPE_CHECKING:
    from zipssl.train.setup import TaskBuilder

Settings = TypeVar("Settings", bound=StageSettings)


class TrainCommand(Command[Settings, TrainResult]):
    """`task_name` is the `LoopTask` class, as `module:name`. `zipssl plan` and `zipssl selftest` also use it."""

    def __init__(self, stage: str, settings_class: type[Settings], task_name: str) -> None:
        super().__init__(settings_class, self._train, describe_result, ignored_flags(settings_class))
        self.stage, self._task_name = stage, task_name

    def import_task(self) -> "TaskBuilder[Settings]":
        return pkgutil.resolve_name(self._task_name)

    def _train(self, settings: Settings) -> TrainResult | None:
        from zipssl.train.main import train

        return train(self.stage, settings, self.import_task())
