"""`zipssl.train`."""

import math
from collections.abc import Sequence
from functools import partial

from zipssl.command import parse_with_storage
from zipssl.custom.adapter import TaskAdapter, TaskSettings
from zipssl.custom.task import Task
from zipssl.errors import UserError
from zipssl.storage.settings import using_storage
from zipssl.train import main
from zipssl.train.result import TrainResult

_RESERVED_NAMES = ("pretrain", "finetune")
_RESERVED_METRICS = ("loss", "count", "frames", "update", "epoch", "hours", "lr", "cuts", "skipped_cuts")


def train(task: Task, flags: Sequence[str] = (), **settings: object) -> TrainResult | None:
    """Train or resume `task`, and return the keys of `--json`; under torchrun, None on every rank but the first.

    `flags` are command-line words, such as `sys.argv[1:]`. They override `settings`, such as `num_updates=100`.
    """
    _check_task(task)
    base = {name: value for name, value in settings.items() if value is not None}
    words = [str(word) for word in flags]
    parsed, storage, _ = parse_with_storage(TaskSettings, words, "zipssl.train", {}, base)
    with using_storage(storage):
        return main.train(task.name, parsed, partial(TaskAdapter, task))


def _check_task(task: Task) -> None:
    if not isinstance(task, Task):
        raise UserError(f"{task!r} is not a zipssl.Task", "Give an instance of a subclass of it")
    if task.name in _RESERVED_NAMES or not task.name.replace("-", "_").isidentifier():
        raise UserError(f"a task cannot be named {task.name!r}", "Give it one word other than pretrain or finetune")
    if not 0 < getattr(task, "chance_loss", 0) < math.inf:
        raise UserError(
            "the task needs a positive `chance_loss`", "Set it to the loss of guessing: log(N) for N classes"
        )
    if isinstance(task.metrics, str) or set(task.metrics) & set(_RESERVED_METRICS):
        raise UserError(
            f"`metrics` cannot be {task.metrics!r}", f"List names other than {', '.join(_RESERVED_METRICS)}"
        )
