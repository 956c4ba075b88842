"""A training stage as a command: set it up, account for it, and launch its ranks."""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from functools import partial
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from zipcore.allocator import keep_freed_memory
from zipcore.files import write_json
from zipcore.messages import copying_messages_to, say
from zipcore.places import CONFIG_NAME, LOG_NAME
from zipcore.processes import is_first_process
from zipcore.training.account import account, describe_account
from zipcore.training.folder import RunFolder
from zipcore.training.hardware import Hardware, choose_device_type
from zipcore.training.launch import count_ranks, launch, starts_children
from zipcore.training.loader import Loader, count_workers
from zipcore.training.loop import Trainer
from zipcore.training.ranks import Ranks
from zipcore.training.run_log import FORMAT_VERSION, RunLog
from zipcore.training.settings import TrainingSettings
from zipcore.training.setup import Run, TaskBuilder, set_up


def plan(stage: str, stage_settings: Any, build_task: TaskBuilder) -> dict[str, Any]:
    """Needs no GPU, so that a run can be planned on a login node."""
    settings: TrainingSettings = stage_settings.training
    run = set_up(stage_settings, build_task, RunFolder(settings.run_dir(stage), stage), settings.world_size or 1)
    device_type = "cuda" if settings.device == "cuda" else choose_device_type(settings, local_ranks=0)
    return account(run, device_type, torch.get_num_threads())


def train(stage: str, stage_settings: Any, build_task: TaskBuilder) -> dict[str, Any]:
    settings: TrainingSettings = stage_settings.training
    world_size, local_ranks = count_ranks(settings.world_size)
    device_type = choose_device_type(settings, local_ranks)
    folder = RunFolder(settings.run_dir(stage), stage)
    host_threads = torch.get_num_threads()
    with ExitStack() as stack:
        stack.enter_context(one_thread())
        # A folder is made only for a run that has passed its checks.
        owns_early = is_first_process() and folder.path.exists()
        if owns_early:
            stack.enter_context(folder.owned())
        run = set_up(stage_settings, build_task, folder, world_size)
        if result := run.finished_result():
            say(f"the run in {folder.path} is finished; raise --num-epochs or --num-updates, or give another --exp-dir")
            return result if is_first_process() else {}
        if is_first_process():
            if not owns_early:
                stack.enter_context(folder.owned())
            stack.enter_context(copying_messages_to(folder.path / LOG_NAME))
            _announce(run, account(run, device_type, host_threads))
        if starts_children(world_size) and not _may_fork(device_type):
            del run  # it may hold a whole checkpoint
            afresh = partial(_set_up_and_train_rank, stage_settings, build_task, folder, device_type, host_threads)
            return launch(afresh, world_size, settings.rank_timeout)
        work = partial(_train_rank, run, device_type, host_threads)
        return launch(work, world_size, settings.rank_timeout, fork=True)


def train_joined(run: Run, ranks: Ranks, hardware: Hardware, loader: Loader, stop: threading.Event) -> dict[str, Any]:
    """Train on ranks that have joined, and stay so. The run's folder must exist."""
    hardware.agree_on_precision(ranks)  # the first collective: NCCL also takes its memory now, while there is some
    with ExitStack() as stack:
        log = stack.enter_context(closing(RunLog(run.folder, run.settings.tensorboard))) if ranks.is_first else None
        if log:
            say(f"training in {hardware.precision}, with {torch.get_num_threads()} thread(s) per rank")
        result = Trainer(run, ranks, hardware, loader, log, stop).train()
    ranks.gather(None)  # until the first rank has written the last file
    return result


def _may_fork(device_type: str) -> bool:
    """Forked ranks share the imports and the checked corpus, but CUDA may not work in them."""
    return device_type == "cpu"


@contextmanager
def one_thread() -> Iterator[None]:
    """A thread pool does not survive a fork, and loaders should leave the cores to the model."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(threadpool_limits({"libscipy_openblas": 1, "libopenblas": 1}))
        yield


def _announce(run: Run, figures: dict[str, Any]) -> None:
    say(describe_account(figures))
    config = {"format_version": FORMAT_VERSION, "stage": run.task.stage, "settings": run.flags, "plan": figures}
    write_json(run.folder.path / CONFIG_NAME, config)


def _set_up_and_train_rank(
    stage_settings: Any,
    build_task: TaskBuilder,
    folder: RunFolder,
    device_type: str,
    host_threads: int,
    ranks: Ranks,
    stop: threading.Event,
) -> dict[str, Any]:
    """The launcher holds the folder, has said all that setting up says, and reports the error."""
    with one_thread():
        with redirect_stderr(io.StringIO()):
            run = set_up(stage_settings, build_task, folder, ranks.world_size)
        with copying_messages_to(folder.path / LOG_NAME, with_error=False):
            return _train_rank(run, device_type, host_threads, ranks, stop)


def _train_rank(run: Run, device_type: str, host_threads: int, ranks: Ranks, stop: threading.Event) -> dict[str, Any]:
    keep_freed_memory()
    with closing(Loader(run.task, count_workers(run.settings.num_workers, device_type, ranks.local_size))) as loader:
        hardware = Hardware(run.settings, device_type, ranks, host_threads)
        ranks.join(hardware.device)
        result = train_joined(run, ranks, hardware, loader, stop)
        ranks.leave()
    return result if ranks.is_first else {}
