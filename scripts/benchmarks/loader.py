"""The speed of `ssl.pretrain` on Opus files, over its speed on the same batches already in memory."""

import time
from collections.abc import Iterable, Iterator
from itertools import repeat
from pathlib import Path
from unittest.mock import patch

from scripts.benchmarks.processes import in_own_process
from scripts.benchmarks.real_run import labelled_corpus, pretrain
from zipssl.data.dataset import Split
from zipssl.data.loader import Loader, PendingBatches
from zipssl.data.microbatches import MicroBatch
from zipssl.data.sampler import PlannedUpdate
from zipssl.train.loop import Trainer

_TURNS, _UPDATES = 3, 90  # with `tiny`, which leaves the loader the least time
# An epoch is 38 updates. The first decodes the audio; every later one reads the feature cache.
_SPANS = {"loader_first_epoch": (10, 34), "loader": (42, _UPDATES)}


def measure() -> dict[str, list[float]]:
    with labelled_corpus() as corpus:
        turns = [[in_own_process(_seconds, corpus, in_memory) for in_memory in (True, False)] for _ in range(_TURNS)]
    return {key: [memory_s[key] / files_s[key] for memory_s, files_s in turns] for key in _SPANS}


def _seconds(corpus: Path, in_memory: bool) -> dict[str, float]:
    prefetch, update, ends = Loader.prefetch, Trainer.update, []

    def all_at_once(
        loader: Loader, split: Split, work: Iterable[tuple[object, list[MicroBatch]]]
    ) -> Iterator[tuple[object, PendingBatches]]:
        updates = list(prefetch(loader, split, work))
        return iter([(label, [(part, repeat(get()).__next__) for part, get in loaded]) for label, loaded in updates])

    def timed(trainer: Trainer, planned: PlannedUpdate, pending: PendingBatches) -> dict[str, float]:
        totals = update(trainer, planned, pending)
        ends.append(time.perf_counter())
        return totals

    with (
        patch.object(Loader, "prefetch", all_at_once if in_memory else prefetch),
        patch.object(Trainer, "update", timed),
    ):
        pretrain(corpus, f"--model tiny --num-updates {_UPDATES} --save-every-n {_UPDATES}")
    return {key: ends[last - 1] - ends[first - 1] for key, (first, last) in _SPANS.items()}
