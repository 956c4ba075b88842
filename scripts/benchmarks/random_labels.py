"""Labels for benchmarks in which only their number matters."""

from pathlib import Path

import numpy as np

from zipssl.audio.rates import FRAME_HOP_SAMPLES, FRAME_RATE_HZ
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import write_labels
from zipssl.paths import labels_in

_NUM_CLASSES = 500


def write_random_labels(manifest_dir: Path, split: str, rng: np.random.Generator) -> None:
    corpus = Corpus.of_split(manifest_dir, split)
    write_labels(
        labels_in(manifest_dir),
        split,
        corpus,
        lambda row: rng.integers(_NUM_CLASSES, size=corpus.num_samples[row] // FRAME_HOP_SAMPLES),
        rate_hz=FRAME_RATE_HZ,
        num_classes=_NUM_CLASSES,
        codebook_hash="random",
    )
