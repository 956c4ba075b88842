"""Short runs of the real training loop, on the ranks of the self-test."""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from zipssl.data.loader import Loader, PendingBatches, count_workers
from zipssl.data.sampler import PlannedUpdate
from zipssl.tools.selftest.context import Context
from zipssl.tools.selftest.outcome import Failed
from zipssl.tools.selftest.tunes import make_corpus
from zipssl.tools.stages import find_training_command
from zipssl.train.checkpointing import ExpDir
from zipssl.train.hardware import Hardware
from zipssl.train.loop import Trainer
from zipssl.train.main import one_thread
from zipssl.train.metrics import EVENTS_NAME, MetricsLogger, read_lines
from zipssl.train.result import TrainResult
from zipssl.train.setup import Run, set_up

# Every layer has the same shape, as each shape takes a minute to compile.
SMALL_MODEL = (
    "--model tiny --downsampling-factor 2,2 --num-encoder-layers 1 --encoder-dim 48 --encoder-unmasked-dim 32 "
    "--feedforward-dim 96 --num-heads 2 --cnn-module-kernel 15 --query-head-dim 8 --value-head-dim 8 --pos-dim 16"
)
HEADS = {"ctc": "--use-ctc 1", "transducer": "--use-transducer 1", "attention": "--use-attention-decoder 1"}
_CORPORA: dict[str, Callable[[Path], Path]] = {
    "short": partial(make_corpus, num_train=48, num_dev=8),
    # A transducer takes long to choose the frame of a long note on which it emits.
    "brisk": partial(make_corpus, num_train=48, num_dev=8, notes=(6, 14), note_frames=8),
    "long": partial(make_corpus, num_train=24, num_dev=2, notes=(17, 26), audio_format="flac"),  # like LibriSpeech
}


class WatchedTrainer(Trainer):
    """Leaves each update to `around_update`, which is given its batches and a function that runs it."""

    around_update: (
        Callable[[PlannedUpdate, PendingBatches, Callable[[PendingBatches], dict[str, float]]], dict[str, float]] | None
    ) = None

    def update(self, update: PlannedUpdate, loaded: PendingBatches) -> dict[str, float]:
        proceed = partial(super().update, update)
        return self.around_update(update, loaded, proceed) if self.around_update else proceed(loaded)


def ready(loaded: PendingBatches) -> PendingBatches:
    """The same batches, once they are all in memory."""
    return [(part, repeat(get_batch()).__next__) for part, get_batch in loaded]


def corpus(context: Context, name: str = "short") -> Path:
    """The manifest dir, which is made on first use."""
    folder = context.folder / f"{name}-tunes"
    if context.writes and not (folder / "made").exists():
        shutil.rmtree(folder, ignore_errors=True)
        _CORPORA[name](folder)
        (folder / "made").touch()
    context.joined_ranks.barrier()
    return folder / "manifests"


def new_run(context: Context, stage: str, name: str, flags: str, corpus_name: str = "short") -> Run:
    """A run in the folder `name`, which goes on from any checkpoint there, as a repeated command does."""
    command = find_training_command(stage)
    folder = ExpDir(context.folder / name, stage)
    manifest_dir = corpus(context, corpus_name)
    words = ["--manifest-dir", str(manifest_dir), "--exp-dir", str(folder.path), "--tensorboard", "0"]
    words += ["--device", context.device_type, "--precision", context.hardware.precision]
    words += ["--compile", str(context.is_compiled), "--valid-interval", "1000", "--feature-cache-gb", "0"]
    if context.settings.num_workers is not None:
        words += ["--num-workers", str(context.settings.num_workers)]
    settings = command.parse([*words, *flags.split()], f"zipssl {stage}")[0]
    run = set_up(settings, command.import_task(), folder, context.ranks.world_size)
    context.joined_ranks.barrier()  # every rank has read the folder before the first one writes to it
    return run


@contextmanager
def open_loader(context: Context, run: Run) -> Iterator[Loader]:
    with one_thread(), closing(Loader(run.task.datasets, workers_of(context, run))) as loader:
        yield loader


def workers_of(context: Context, run: Run) -> int:
    return count_workers(run.settings.num_workers, context.device_type, context.ranks.local_size)


@contextmanager
def open_trainer(context: Context, run: Run, stop: threading.Event | None = None) -> Iterator[WatchedTrainer]:
    with ExitStack() as stack:
        loader, log = stack.enter_context(open_loader(context, run)), None
        hardware = Hardware(run.settings, context.device_type, context.ranks, context.host_threads)
        if context.ranks.is_first:
            stack.enter_context(run.exp_dir.locked())
            log = stack.enter_context(closing(MetricsLogger(run.exp_dir, tensorboard=False)))
        yield WatchedTrainer(run, context.joined_ranks, hardware, loader, log, stop or threading.Event())


def train(context: Context, trainer: Trainer) -> TrainResult:
    """The result of a run that went well. The loop survives much that a healthy machine never asks of it."""
    result = trainer.train()
    if context.ranks.is_first:
        run = trainer.run
        for event in events(run):
            if event["kind"] in ("fallback", "rollback"):
                raise Failed(str(event["text"]))
            # fp16 finds its loss scale by overflowing.
            if event["kind"] == "skipped_update" and context.hardware.precision != "fp16":
                raise Failed(str(event["text"]))
        if result["path"] == "plain" and context.has_tuned_path:
            raise Failed("the run took the plain path, and its log does not say why")
        if run.exp_dir.skipped_path.exists():
            cut_id, _, reason = run.exp_dir.skipped_path.read_text().splitlines()[0].partition("\t")
            raise Failed(f"cut {cut_id} was skipped: {reason}")
    return result


def events(run: Run) -> list[dict[str, Any]]:
    return read_lines(run.exp_dir.path / EVENTS_NAME)
