"""Short runs of the real training loop, on the ranks of the self-test."""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path

from zipssl.config import flag
from zipssl.data.loader import Loader, PendingBatches, count_workers
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckFailed
from zipssl.tools.selftest.tone_corpus import make_corpus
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
    "--model tiny --downsampling-factor 2,2 --num-encoder-layers 1 --encoder-dim 48 "
    "--feedforward-dim 96 --num-heads 2 --cnn-module-kernel 15 --query-head-dim 8 --value-head-dim 8 --pos-dim 16"
)
OWN_SIZES = {"zipformer": "--encoder-unmasked-dim 32", "zapformer": "--residual-dim 48"}
HEADS = {"ctc": "--use-ctc 1", "transducer": "--use-transducer 1", "attention": "--use-attention-decoder 1"}
_CORPORA: dict[str, Callable[[Path], Path]] = {
    "short": partial(make_corpus, num_train=48, num_dev=8),
    # A transducer learns much sooner on short notes, where it has few frames to choose from.
    "short-notes": partial(make_corpus, num_train=48, num_dev=8, notes=(6, 14), note_frames=8),
    "long": partial(make_corpus, num_train=24, num_dev=2, notes=(17, 26), audio_format="flac"),  # like LibriSpeech
}


def small_model(context: CheckContext) -> str:
    return f"{SMALL_MODEL} {OWN_SIZES[context.settings.encoder]}"


def preloaded(loaded: PendingBatches) -> PendingBatches:
    """The same batches, once they are all in memory."""
    return [(part, repeat(get_batch()).__next__) for part, get_batch in loaded]


def new_run(context: CheckContext, stage: str, name: str, flags: str, corpus: str = "short") -> Run:
    """A run in the folder `name`. Like a repeated command, it resumes from any checkpoint there."""
    root, command = context.shared_folder or context.own_folder, find_training_command(stage)
    if (context.ranks.is_first or not context.shared_folder) and not (root / corpus / "made").exists():
        shutil.rmtree(root / corpus, ignore_errors=True)  # a worker that was killed may have left a part
        _CORPORA[corpus](root / corpus)
        (root / corpus / "made").touch()
    context.joined_ranks.barrier()
    words = ["--manifest-dir", str(root / corpus / "manifests"), "--exp-dir", str(root / name), "--tensorboard", "0"]
    words += ["--device", context.device_type, "--precision", context.hardware.precision]
    words += ["--compile", str(context.hardware.compiles), "--valid-interval", "1000", "--feature-cache-gb", "0"]
    for name_of_flag in ("encoder", "optimizer", "num_workers"):
        if (value := getattr(context.settings, name_of_flag)) is not None:
            words += [flag(name_of_flag), str(value)]
    settings = command.parse([*words, *flags.split()], f"zipssl {stage}")[0]
    run = set_up(settings, command.import_task(), ExpDir(root / name, stage), context.ranks.world_size)
    context.joined_ranks.barrier()  # every rank has read the folder before the first one writes to it
    return run


@contextmanager
def open_loader(context: CheckContext, run: Run) -> Iterator[tuple[Loader, int]]:
    """With its number of workers."""
    num_workers = count_workers(run.settings.num_workers, context.device_type, context.ranks.local_size)
    with one_thread(), closing(Loader(run.task.datasets, num_workers)) as loader:
        yield loader, num_workers


@contextmanager
def open_trainer(context: CheckContext, run: Run, trainer_class: type[Trainer] = Trainer) -> Iterator[Trainer]:
    with ExitStack() as stack:
        (loader, _), log = stack.enter_context(open_loader(context, run)), None
        hardware = Hardware(run.settings, context.device_type, context.ranks, context.host_threads)
        if context.ranks.is_first:
            stack.enter_context(run.exp_dir.locked())
            log = stack.enter_context(closing(MetricsLogger(run.exp_dir, tensorboard=False)))
        yield trainer_class(run, context.joined_ranks, hardware, loader, log, threading.Event())


def train(context: CheckContext, trainer: Trainer) -> TrainResult:
    """Train, and fail the check if the loop had to recover from anything, which a healthy machine never needs."""
    first_path, result = trainer.state.model.encoder.path_name, trainer.train()
    if context.ranks.is_first:
        run, may_overflow = trainer.run, context.hardware.precision == "fp16"  # its loss scale grows until it does
        for event in read_lines(run.exp_dir.path / EVENTS_NAME):
            if event["kind"] in ("fallback", "rollback") or (event["kind"] == "skipped_update" and not may_overflow):
                raise CheckFailed(str(event["text"]))
        if result["path"] != first_path:
            raise CheckFailed("the run took the plain path, and its log does not say why")
        if run.exp_dir.skipped_path.exists():
            cut_id, _, reason = run.exp_dir.skipped_path.read_text().splitlines()[0].partition("\t")
            raise CheckFailed(f"cut {cut_id} was skipped: {reason}")
    return result
