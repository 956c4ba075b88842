"""A synthetic corpus that a very small model learns in seconds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from zipssl.audio.rates import FRAME_HOP_SAMPLES, SAMPLE_RATE
from zipssl.cli import find_command
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import write_labels

WORDS = ("do", "re", "mi", "fa")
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
    """Tunes of four notes, and their manifest dir. Each note is a word of the transcript, and its frames' label."""
    rng, tunes, note_samples = np.random.default_rng(seed), {}, note_frames * FRAME_HOP_SAMPLES
    for split, size in {"train": num_train, "dev": num_dev}.items():
        for index in range(size):
            tune = rng.integers(len(WORDS), size=rng.integers(*notes))
            hz = np.repeat(400.0 * (1 + tune), note_samples)
            places = np.arange(len(hz))
            gate = places % note_samples > 1000
            samples = 0.3 * gate * np.sin(2 * np.pi * hz * places / SAMPLE_RATE) + rng.normal(0, 0.01, len(hz))
            samples = samples[: len(hz) - FRAME_HOP_SAMPLES * rng.integers(note_frames // 3)]
            path = folder / split / f"{split}-speaker{index % 2}" / f"{split}{index:02d}.{audio_format}"
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, samples, SAMPLE_RATE, _SUBTYPES[audio_format])
            path.with_suffix(".txt").write_text(" ".join(WORDS[note] for note in tune))
            tunes[path.stem] = np.repeat(tune, note_frames)[: len(samples) // FRAME_HOP_SAMPLES]
    manifests = folder / "manifests"
    words = [folder / "train", "--dev", folder / "dev", "--manifest-dir", manifests]
    prepare = find_command("prepare")
    prepare.run(prepare.parse([str(word) for word in words], "zipssl prepare")[0])
    label(manifests, lambda corpus, row: tunes[corpus.audio_path(row).stem], len(WORDS))
    return manifests


def label(
    manifests: Path,
    labels_of: Callable[[Corpus, int], np.ndarray],
    num_classes: int,
    rate_hz: int = 50,
    name: str = "labels",
) -> None:
    for split in ("train", "dev"):
        corpus = Corpus.of_split(manifests, split)
        write_labels(
            manifests / name,
            split,
            corpus,
            partial(labels_of, corpus),
            rate_hz=rate_hz,
            num_classes=num_classes,
            codebook_hash=name,
        )
