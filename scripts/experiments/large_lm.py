"""What a model of 50 million n-grams costs to open and to use: `python -m scripts.experiments.large_lm FILE`

The model is synthetic: random 2-, 3- and 4-grams of 200,000 made-up words. It is written to FILE unless that exists.
"""

import multiprocessing
import resource
import string
import sys
import time
from pathlib import Path

import numpy as np

from zipssl.asr.search.fusion import read_fusion
from zipssl.asr.search.ngrams import MARKS, NgramTable, Order, write_model
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import build_tokenizer

COUNTS = (200_000, 15_000_000, 20_000_000, 14_800_000)
LOOK_UPS = 100_000


def build(path: Path) -> None:
    rng, letters = np.random.default_rng(0), np.array(list(string.ascii_lowercase))
    words = [*MARKS, *map("".join, rng.choice(letters, (COUNTS[0] - len(MARKS), 9)).tolist())]
    ids: list[np.ndarray] = [np.arange(len(words))[:, None]]
    ids += [rng.integers(len(words), size=(count, length), dtype="i4") for length, count in enumerate(COUNTS[1:], 2)]
    orders = [Order(each, *-rng.random((2, len(each)), np.float32)) for each in ids]
    write_model(path, NgramTable(words, orders).respelled())


def main(file: str) -> None:
    def peak_gb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    if not (path := Path(file)).exists():  # in a process of its own, whose memory is then not counted
        with multiprocessing.Pool(1) as pool:
            pool.apply(build, (path,))
    started = time.process_time()
    model = read_fusion(path, build_tokenizer([string.ascii_lowercase], "char"), Normalisation(), 1.0, 0.0).model
    count, size_gb = sum(len(order.ngrams) for order in model.orders), path.stat().st_size / 1e9
    print(f"{count:,} n-grams, {size_gb:.2f} GB: opened in {time.process_time() - started:.1f} s, {peak_gb():.2f} GB")
    ngrams, started = np.random.default_rng(1).choice(model.words, (LOOK_UPS, 4)).tolist(), time.process_time()
    for *history, word in ngrams:
        model.log_prob(tuple(history), word)
    print(
        f"a look-up that backs off fully: {1e6 * (time.process_time() - started) / LOOK_UPS:.0f} µs, {peak_gb():.2f} GB"
    )
    for order in model.orders:
        for column in order:
            column.max()
    print(f"with every page read: {peak_gb():.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
