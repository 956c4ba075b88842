"""Pretraining examples: crops of the input with their labels, and a mask for each."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manifests.inputs import Frames, Inputs, collate, count_frames
from manifests.labels.store import LabelStore
from manifests.utterances import Utterances
from zipcore.errors import AudioError
from zipcore.keys import keyed_rng
from zipcore.masking import Corruption
from zipcore.rates import FRAME_HOP_SAMPLES, FRAME_RATE_HZ
from zipcore.training.order import Integers
from zipcore.training.planner import Draws
from zipcore.training.task import Batch

_MIN_SPANS = 2


@dataclass(frozen=True)
class Examples:
    """One split, as the loop's `Items`."""

    utterances: Utterances
    inputs: Inputs
    labels: LabelStore
    crop_frames: int
    corruption: Corruption
    seed: int
    masked_weight: float = 1.0
    unmasked_weight: float = 0.0

    def for_validation(self) -> "Examples":
        return replace(self, corruption=Corruption(self.corruption.mask_prob, self.corruption.mask_length), seed=0)

    def count(self, epoch: int) -> int:
        return self.utterances.count(epoch)

    def lengths(self, epoch: int, items: Integers) -> Integers:
        rows, owners = self.utterances.members(epoch, items)
        frames = np.bincount(owners, count_frames(self.inputs.corpus.num_samples[rows]), len(items))
        return np.minimum(frames.astype(np.int64), self.crop_frames) * FRAME_HOP_SAMPLES

    def load(self, draws: Draws) -> Batch:
        corpus = self.inputs.corpus
        utterances, cut_ids, skipped = [], [], {}
        for epoch, item in draws.pairs():
            rows, pieces = self.utterances.rows_of(epoch, item), []
            for row in rows:
                try:
                    pieces.append(self._frames_and_labels(row))
                    cut_ids.append(corpus.cut_id(row))
                except AudioError as error:
                    skipped[corpus.cut_id(row)] = error.cause
            if pieces:
                frames, labels = map(np.concatenate, zip(*pieces, strict=True))
                rng = keyed_rng(self.seed, "crop", epoch, int(corpus.id_hashes[rows[0]]))
                start = rng.integers(max(0, len(frames) - self.crop_frames) + 1)
                crop = slice(start, start + self.crop_frames)
                utterance = self.inputs.corrupt(frames[crop], self.corruption, rng, _MIN_SPANS)
                utterances.append(utterance | {"labels": labels[crop], "valid": np.ones(len(labels[crop]), np.bool_)})
        return Batch(self._scored(collate(utterances)) if utterances else {}, cut_ids, skipped)

    def _frames_and_labels(self, row: int) -> tuple[Frames, Integers]:
        frames = self.inputs.load(row)
        labels = self.labels.get(row)
        # Features of whole windows end a frame or two early; their last label stands for those.
        places = np.minimum(np.arange(len(frames)) * self.labels.rate_hz // FRAME_RATE_HZ, len(labels) - 1)
        return frames, labels[places]

    def _scored(self, arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        valid, mask = arrays.pop("valid"), arrays["frame_mask"]
        scored = np.flatnonzero(valid if self.unmasked_weight else mask)
        weights = np.where(mask.reshape(-1)[scored], self.masked_weight, self.unmasked_weight).astype(np.float32)
        return arrays | {"scored": scored, "labels": arrays["labels"].reshape(-1)[scored], "weights": weights}
