"""Decoding cuts in threads, ahead of a GPU that would otherwise wait for them, or to hide a server's latency."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.processes import count_cores
from zipssl.storage.remote import CONNECTIONS
from zipssl.storage.settings import may_use_network

_MAX_THREADS = 8  # libsndfile releases the GIL, but the steps around it do not
_REMOTE_AHEAD_SAMPLES = 600 * SAMPLE_RATE


def count_threads() -> int:
    return min(_MAX_THREADS, count_cores())


def read_ahead(
    corpus: Corpus, rows: Iterable[int], ahead_samples: int
) -> Iterator[tuple[int, Callable[[], np.ndarray]]]:
    """Each row in order, with a call that gives its audio or raises AudioError.

    With 0 and local audio, that call does the reading.
    """
    if may_use_network():
        ahead_samples = max(ahead_samples, _REMOTE_AHEAD_SAMPLES)
    if not ahead_samples:
        yield from ((row, partial(corpus.load_audio, row)) for row in rows)
        return
    pool = ThreadPoolExecutor(CONNECTIONS if may_use_network() else count_threads())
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
        pool.shutdown(wait=False, cancel_futures=True)
