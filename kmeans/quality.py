"""How evenly labels use their clusters, and how well they agree with phones."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans.alignments import Alignments
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.data.cut import hash_text
from zipssl.data.entropy import entropy_nats
from zipssl.data.labels.store import LabelStore
from zipssl.errors import AudioError
from zipssl.messages import warn


def entropy_bits(counts: NDArray[np.integer]) -> float:
    return entropy_nats(counts) / math.log(2)


def cluster_use(counts: NDArray[np.int64]) -> dict[str, Any]:
    return {
        "frames": int(counts.sum()),
        "clusters_used": int(np.count_nonzero(counts)),
        "entropy_bits": entropy_bits(counts),
        "commonest_share": float(counts.max() / max(1, counts.sum())),
    }


def agreement(joint: NDArray[np.int64]) -> dict[str, float]:
    """HuBERT's three measures, from the frames counted by (phone, cluster)."""
    phone_bits = entropy_bits(joint.sum(axis=1))
    shared_bits = phone_bits + entropy_bits(joint.sum(axis=0)) - entropy_bits(joint)
    return {
        "pnmi": shared_bits / phone_bits if phone_bits else float("nan"),
        "phone_purity": float(joint.max(axis=0).sum() / joint.sum()),
        "cluster_purity": float(joint.max(axis=1).sum() / joint.sum()),
    }


def aligned_rows(alignments: Alignments, corpora: dict[str, Corpus]) -> dict[str, NDArray[np.intp]]:
    """The rows of each split that the alignments describe."""
    id_hashes = np.array([hash_text(cut_id) for cut_id in alignments.phones], dtype=np.uint64)
    rows = {split: np.flatnonzero(np.isin(corpus.id_hashes, id_hashes)) for split, corpus in corpora.items()}
    for split, corpus in corpora.items():
        for row in rows[split].tolist():
            alignments.check_fits(corpus.cut_id(row), corpus.num_samples[row] / SAMPLE_RATE)
    num_found = sum(map(len, rows.values()))
    if not num_found:
        cause = f"none of its ids, such as {next(iter(alignments.phones))}, is that of a train or dev cut"
        raise alignments.file.error(0, cause, f"Use the ids of the cuts, such as {corpora['train'].cut_id(0)}")
    if num_found < len(id_hashes):
        warn(f"{len(id_hashes) - num_found} of the {len(id_hashes)} ids in {alignments.file.path} match no cut")
    return rows


def count_pairs(alignments: Alignments, corpus: Corpus, store: LabelStore, rows: Iterable[int]) -> NDArray[np.int64]:
    """Frames by (phone, cluster)."""
    joint = np.zeros((alignments.num_symbols, store.num_classes), dtype=np.int64)
    for row in rows:
        try:
            labels = store.get(row)
        except AudioError:
            continue
        symbols = alignments.symbols_of_frames(corpus.cut_id(row), len(labels), store.rate_hz)
        np.add.at(joint, (symbols[symbols >= 0], labels[symbols >= 0]), 1)
    return joint
