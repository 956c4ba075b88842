"""The speed of `ssl.pretrain` on Opus files, over its speed on the same batches already in memory."""

import time
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import Any
from unittest.mock import patch

from scripts.benchmarks.real_run import in_own_process, labelled_corpus, pretrain
from zipcore.training.loader import Loader
from zipcore.training.loop import Trainer

_TURNS, _UPDATES, _WARMUP_UPDATES = 3, 60, 10  # with `tiny`, which leaves the loader the least time


def measure() -> dict[str, list[float]]:
    with labelled_corpus() as corpus:
        turns = [[in_own_process(_seconds, corpus, in_memory) for in_memory in (True, False)] for _ in range(_TURNS)]
    return {"loader": [memory_s / files_s for memory_s, files_s in turns]}


def _seconds(corpus: Path, in_memory: bool) -> float:
    ahead, update, ends = Loader.ahead, Trainer.update, []

    def all_at_once(*arguments: Any) -> Iterator[Any]:
        shares = list(ahead(*arguments))
        return iter([(label, [(part, repeat(get()).__next__) for part, get in loaded]) for label, loaded in shares])

    def timed(*arguments: Any) -> dict[str, float]:
        totals = update(*arguments)
        ends.append(time.perf_counter())
        return totals

    with patch.object(Loader, "ahead", all_at_once if in_memory else ahead), patch.object(Trainer, "update", timed):
        pretrain(corpus, f"--model tiny --num-updates {_UPDATES} --save-every-n {_UPDATES}")
    return ends[-1] - ends[_WARMUP_UPDATES - 1]
