"""What a finished labelling has to say."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans.alignments import Alignments
from kmeans.codebook import Codebook
from kmeans.extractor import why_unusable
from kmeans.quality import agreement, cluster_use, count_pairs
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import LabelStore
from zipssl.errors import UserError
from zipssl.limits import MAX_UNUSABLE_SHARE
from zipssl.messages import warn

FORMAT_VERSION = 1
_CHECK = "`python -m manifests.check` lists every fault. Mend the audio and repeat this command"


def summarise_codebook(folder: Path, codebook: Codebook) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "label_dir": str(folder),
        **asdict(codebook.fitting.sampling.source),
        "rate_hz": codebook.rate_hz,
        "num_clusters": len(codebook.centres),
        "codebook_hash": codebook.hash,
    }


def summarise_labels(corpora: dict[str, Corpus], stores: dict[str, LabelStore]) -> dict[str, Any]:
    """Train's figures, with dev's under "dev"."""
    splits = {split: _summarise_split(split, corpus, stores[split]) for split, corpus in corpora.items()}
    train = splits.pop("train")
    if train["commonest_share"] > max(0.5, 2 / stores["train"].num_classes):
        warn(f"one cluster holds {train['commonest_share']:.0%} of the train frames: the audio may be mostly silence")
    return train | splits | {"counts": stores["train"].counts.tolist()}


def summarise_agreement(
    alignments: Alignments, rows: dict[str, NDArray[np.intp]], corpora: dict[str, Corpus], stores: dict[str, LabelStore]
) -> dict[str, Any]:
    joint = np.sum([count_pairs(alignments, corpora[split], stores[split], rows[split]) for split in rows], axis=0)
    if not joint.any():
        raise alignments.file.error(0, "its phones cover no labelled frame", "Check its times, and the cuts' audio")
    return agreement(joint) | {"aligned_cuts": sum(map(len, rows.values())), "aligned_frames": int(joint.sum())}


def _summarise_split(split: str, corpus: Corpus, store: LabelStore) -> dict[str, Any]:
    skipped = store.skipped_rows()
    if len(skipped):
        reason = why_unusable(corpus, skipped[0]) or f"cut {corpus.cut_id(skipped[0])} could not be read then"
        cause = f"{len(skipped)} of the {len(corpus)} {split} cuts have no labels ({reason})"
        if len(skipped) > MAX_UNUSABLE_SHARE * len(corpus):
            raise UserError(cause, _CHECK)
        warn(f"{cause}. Pretraining skips them. {_CHECK} to add them.")
    return {"cuts": len(corpus), "skipped_cuts": len(skipped), **cluster_use(store.counts)}
