"""Decoding cuts in threads, ahead of a GPU that would otherwise wait for them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from zipssl.data.corpus import Corpus
from zipssl.processes import count_cores

_MAX_THREADS = 8  # libsndfile releases the GIL, but the steps around it do not


def count_threads() -> int:
    return min(_MAX_THREADS, count_cores())


def read_ahead(
    corpus: Corpus, rows: Iterable[int], ahead_samples: int
) -> Iterator[tuple[int, Callable[[], np.ndarray]]]:
    """Each row in order, with a call that gives its audio or raises AudioError. With 0, that call does the reading."""
    if not ahead_samples:
        yield from ((row, partial(corpus.load_audio, row)) for row in rows)
        return
    pool = ThreadPoolExecutor(count_threads())
    queue: deque[tuple[int, Future[np.ndarray]]] = deque()
    queued_samples = 0
    try:
        for row in rows:
            queue.append((row, pool.submit(corpus.load_audio, row)))
            queued_samples += int(corpus.num_samples[row])
            while queued_samples > ahead_samples:
                first, audio = queue.popleft()
                queued_samples -= int(corpus.num_samples[first])
                yield first, audio.result
        yield from ((row, audio.result) for row, audio in queue)
    finally:
        pool.shutdown(cancel_futures=True)
