"""Running a training stage: set it up, print its plan, and launch its ranks."""

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr
from functools import partial

import torch

from zipssl.data.loader import Loader, count_workers
from zipssl.files import write_json
from zipssl.messages import copying_messages_to, format_count, say
from zipssl.paths import CONFIG_NAME, LOG_NAME
from zipssl.processes import is_first_process, tune_for_training
from zipssl.train.checkpointing import ExpDir
from zipssl.train.distributed import RankGroup, count_ranks, launch, starts_children
from zipssl.train.hardware import Hardware, choose_device_type
from zipssl.train.loop import Trainer
from zipssl.train.metrics import FORMAT_VERSION, MetricsLogger
from zipssl.train.plan import describe_plan, make_plan
from zipssl.train.result import TrainResult
from zipssl.train.setup import Run, Settings, TaskBuilder, set_up


def train(stage: str, stage_settings: Settings, build_task: TaskBuilder[Settings]) -> TrainResult | None:
    """Under torchrun, every rank but the first returns None."""
    settings = stage_settings.training
    world_size, local_ranks = count_ranks(settings.world_size)
    device_type = choose_device_type(settings, local_ranks)
    exp_dir = ExpDir(settings.run_dir(stage), stage)
    host_threads = torch.get_num_threads()
    with ExitStack() as stack:
        stack.enter_context(one_thread())
        # Locking creates the folder, so a new run locks only once its checks have passed.
        locks_early = is_first_process() and exp_dir.path.exists()
        if locks_early:
            stack.enter_context(exp_dir.locked())
        run = set_up(stage_settings, build_task, exp_dir, world_size)
        if result := run.finished_result():
            say(
                f"the run in {exp_dir.path} is finished; raise --num-epochs or --num-updates, or give another --exp-dir"
            )
            return result if is_first_process() else None
        if is_first_process():
            if not locks_early:
                stack.enter_context(exp_dir.locked())
            stack.enter_context(copying_messages_to(exp_dir.path / LOG_NAME))
            plan = make_plan(run, device_type, host_threads)
            say(describe_plan(plan))
            config = {"format_version": FORMAT_VERSION, "stage": stage, "settings": run.flags, "plan": plan}
            write_json(exp_dir.path / CONFIG_NAME, config)
        if starts_children(world_size) and not _may_fork(device_type):
            del run  # it may hold a whole checkpoint
            spawned = partial(_set_up_and_train_rank, stage_settings, build_task, exp_dir, device_type, host_threads)
            return launch(spawned, world_size, settings.rank_timeout)
        return launch(
            partial(_train_rank, run, device_type, host_threads), world_size, settings.rank_timeout, fork=True
        )


@contextmanager
def one_thread() -> Iterator[None]:
    """Start no thread pool before the ranks and loaders fork: it would hang in them, and take the model's cores."""
    from threadpoolctl import threadpool_limits

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.enter_context(threadpool_limits({"libscipy_openblas": 1, "libopenblas": 1}))
        yield


def _may_fork(device_type: str) -> bool:
    """Forked ranks share the imports and the checked corpus, but CUDA may not work in them."""
    return device_type == "cpu"


def _set_up_and_train_rank(
    stage_settings: Settings,
    build_task: TaskBuilder[Settings],
    exp_dir: ExpDir,
    device_type: str,
    host_threads: int,
    ranks: RankGroup,
    stop: threading.Event,
) -> TrainResult | None:
    """The launcher holds the lock, has already printed the messages of `set_up`, and reports any error."""
    with one_thread():
        with redirect_stderr(io.StringIO()):
            run = set_up(stage_settings, build_task, exp_dir, ranks.world_size)
        with copying_messages_to(exp_dir.path / LOG_NAME, with_error=False):
            return _train_rank(run, device_type, host_threads, ranks, stop)


def _train_rank(
    run: Run, device_type: str, host_threads: int, ranks: RankGroup, stop: threading.Event
) -> TrainResult | None:
    tune_for_training()
    num_workers, log = count_workers(run.settings.num_workers, device_type, ranks.local_size), None
    with ExitStack() as stack:
        loader = stack.enter_context(closing(Loader(run.task.datasets, num_workers, stop)))
        hardware = Hardware(run.settings, device_type, ranks, host_threads)
        ranks.join(hardware.device)
        hardware.agree_on_precision(ranks)  # the first collective, so NCCL allocates before the model fills the GPU
        if ranks.is_first:
            log = stack.enter_context(closing(MetricsLogger(run.exp_dir, run.settings.tensorboard)))
            say(f"training in {hardware.precision}, with {format_count(torch.get_num_threads(), 'thread')} per rank")
        result = Trainer(run, ranks, hardware, loader, log, stop).train()
        if log:
            log.close()  # now, because torchrun may kill this rank once another has exited
        ranks.leave()
    return result if ranks.is_first else None
