"""A corpus whose "phones" are pairs of tones, so that the right labels are known."""

import gzip

import numpy as np
import soundfile

from manifests.prepare import COMMAND as PREPARE
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import LabelStore

TONES_HZ = [(300, 2300), (700, 1100), (450, 1700), (900, 3200), (1400, 5000)]
PHONE_SAMPLES = 3200


def speak(phones, random):
    time_s = np.arange(PHONE_SAMPLES) / 16000
    samples = np.concatenate([sum(np.sin(2 * np.pi * hz * time_s) for hz in TONES_HZ[phone]) for phone in phones])
    return ((samples + 0.05 * random.standard_normal(len(samples))) * random.uniform(0.02, 0.3)).astype(np.float32)


def write_tones(folder, count, seed, repeats=2):
    """Return the lines of the CTM."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    lines = []
    for index in range(count):
        name = f"{folder.name}{index:02d}"
        phones = random.permutation(np.arange(len(TONES_HZ) * repeats + index % 3) % len(TONES_HZ))
        soundfile.write(folder / f"{name}.wav", speak(phones, random), 16000)
        lines += [f"{name} 1 {0.2 * place:.2f} 0.20 P{phone}\n" for place, phone in enumerate(phones)]
    return lines


def prepare(root):
    PREPARE.main([root / "train", "--dev", root / "dev", "--manifest-dir", root / "manifests"])


def rewrite_cuts(root, split, change):
    path = root / "manifests" / f"cuts_{split}.jsonl.gz"
    path.write_bytes(gzip.compress(b"".join(change(gzip.decompress(path.read_bytes()).splitlines(keepends=True)))))


def read_labels(root, label_dir, split="train"):
    corpus = Corpus.of_split(root / "manifests", split)
    store = LabelStore.open(label_dir, split, corpus)
    return {corpus.cut_id(row): store.get(row).tolist() for row in range(len(corpus))}
