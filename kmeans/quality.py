"""Label quality: how evenly the clusters are used, and how well they agree with phones (PNMI and the purities)."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kmeans.alignments import Alignments
from kmeans.features import why_unusable
from kmeans.result import ClusterUse
from zipssl.data.corpus import Corpus
from zipssl.data.entropy import entropy_nats
from zipssl.data.labels.store import LabelStore
from zipssl.errors import AudioError, UserError
from zipssl.limits import MAX_UNUSABLE_SHARE
from zipssl.messages import format_count, warn

_REMEDY = "`python -m manifests.check` lists every fault. Fix the audio and repeat this command"


def cluster_use(split: str, corpus: Corpus, store: LabelStore) -> ClusterUse:
    """Also warns of cuts without labels, and fails if there are too many."""
    skipped, counts = store.skipped_rows(), store.counts
    if len(skipped):
        reason = why_unusable(corpus, skipped[0]) or f"cut {corpus.cut_id(skipped[0])} was unreadable at the time"
        cause = f"there are no labels for {len(skipped):,} of {format_count(len(corpus), f'{split} cut')} ({reason})"
        if len(skipped) > MAX_UNUSABLE_SHARE * len(corpus):
            raise UserError(cause, _REMEDY)
        warn(f"{cause}. Pretraining skips such cuts. {_REMEDY} to add them.")
    largest_share = float(counts.max() / max(1, counts.sum()))
    if split == "train" and largest_share > max(0.5, 2 / store.num_classes):
        warn(f"one cluster holds {largest_share:.0%} of the train frames: the audio may be mostly silence")
    return {
        "cuts": len(corpus),
        "skipped_cuts": len(skipped),
        "frames": int(counts.sum()),
        "clusters_used": int(np.count_nonzero(counts)),
        "entropy_bits": _entropy_bits(counts),
        "commonest_share": largest_share,
    }


def count_pairs(alignments: Alignments, corpus: Corpus, store: LabelStore, rows: Iterable[int]) -> NDArray[np.int64]:
    """The number of frames with each (phone, cluster)."""
    joint = np.zeros((alignments.num_symbols, store.num_classes), dtype=np.int64)
    for row in rows:
        try:
            labels = store.get(row)
        except AudioError:
            continue
        symbols = alignments.symbols_of_frames(corpus.cut_id(row), len(labels), store.rate_hz)
        np.add.at(joint, (symbols[symbols >= 0], labels[symbols >= 0]), 1)
    return joint


def agreement(joint: NDArray[np.int64]) -> dict[str, float]:
    """HuBERT's three measures, from the table that `count_pairs` gives."""
    phone_bits = _entropy_bits(joint.sum(axis=1))
    mutual_bits = phone_bits + _entropy_bits(joint.sum(axis=0)) - _entropy_bits(joint)
    return {
        "pnmi": mutual_bits / phone_bits if phone_bits else float("nan"),
        "phone_purity": float(joint.max(axis=0).sum() / joint.sum()),
        "cluster_purity": float(joint.max(axis=1).sum() / joint.sum()),
    }


def _entropy_bits(counts: NDArray[np.integer]) -> float:
    return entropy_nats(counts) / math.log(2)
