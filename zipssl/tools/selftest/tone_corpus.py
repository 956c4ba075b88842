"""A synthetic corpus that a very small model learns in seconds."""

from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.cli import find_command
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import write_labels
from zipssl.paths import SPLITS, labels_in

WORDS = ("do", "re", "mi", "fa")
_LABEL_RATE_HZ = 50  # training repeats or skips labels to suit the encoder's rate
_LABEL_SAMPLES = SAMPLE_RATE // _LABEL_RATE_HZ
_SUBTYPES = {"wav": "FLOAT", "flac": "PCM_16"}


def make_corpus(
    folder: Path,
    num_train: int = 24,
    num_dev: int = 5,
    notes: tuple[int, int] = (2, 7),
    seed: int = 0,
    note_frames: int = 30,
    audio_format: str = "wav",
) -> Path:
    """Write random tunes, and return their manifest dir. Each note is a word, and the label of its frames."""
    rng, tunes, note_samples = np.random.default_rng(seed), {}, note_frames * _LABEL_SAMPLES
    for split, size in {"train": num_train, "dev": num_dev}.items():
        for index in range(size):
            tune = rng.integers(len(WORDS), size=rng.integers(*notes))
            hz = np.repeat(400.0 * (1 + tune), note_samples)
            places = np.arange(len(hz))
            gate = places % note_samples > 1000
            samples = 0.3 * gate * np.sin(2 * np.pi * hz * places / SAMPLE_RATE) + rng.normal(0, 0.01, len(hz))
            samples = samples[: len(hz) - _LABEL_SAMPLES * rng.integers(note_frames // 3)]
            path = folder / split / f"{split}-speaker{index % 2}" / f"{split}{index:02d}.{audio_format}"
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, samples, SAMPLE_RATE, _SUBTYPES[audio_format])
            path.with_suffix(".txt").write_text(" ".join(WORDS[note] for note in tune))
            tunes[path.stem] = np.repeat(tune, note_frames)[: len(samples) // _LABEL_SAMPLES]
    manifests = folder / "manifests"
    words = [folder / "train", "--dev", folder / "dev", "--manifest-dir", manifests]
    prepare = find_command("prepare")
    prepare.run(prepare.parse([str(word) for word in words], "zipssl prepare")[0])
    write = partial(write_labels, rate_hz=_LABEL_RATE_HZ, num_classes=len(WORDS), codebook_hash="labels")
    for split in SPLITS:
        corpus = Corpus.of_split(manifests, split)
        by_row = [tunes[corpus.audio_path(row).stem] for row in range(len(corpus))]
        write(labels_in(manifests), split, corpus, by_row.__getitem__)
    return manifests
