"""The time and memory of grouping short clips: `python -m scripts.benchmarks.grouping NUM_CLIPS...`

The clips are synthetic columns, 1,000 to a speaker. Memory is the peak of allocated arrays, without the pages of
temporary files, which the kernel may drop. 130 million clips need about 12 GB in the temporary folder.
"""

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np

from zipssl.data.corpus import Corpus
from zipssl.data.grouping import group_on_disk


def main(*sizes: str) -> None:
    for count in map(int, sizes):
        rng = np.random.default_rng(0)
        speakers = rng.choice(rng.integers(2**64, size=1 + count // 1000, dtype=np.uint64), count)
        columns = SimpleNamespace(num_samples=np.linspace(8000, 32000, count, dtype=np.int64), speakers=speakers)
        tracemalloc.start()
        started_s = time.process_time()
        group_on_disk(cast(Corpus, columns), range(count), rng, 0.0, Path(tempfile.gettempdir()))
        peak_mb, taken_s = tracemalloc.get_traced_memory()[1] / 1e6, time.process_time() - started_s
        tracemalloc.stop()
        print(f"{count:,} clips: {taken_s:.1f} s, {peak_mb:.0f} MB", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
