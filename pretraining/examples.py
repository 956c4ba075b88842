"""Pretraining examples: crops of the input with their labels, and a mask for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from manifests.inputs import Frames, Inputs, count_frames
from manifests.labels.store import LabelStore
from manifests.splice import Splice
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
        return join([self._utterance(epoch, item) for epoch, item in draws.pairs()])

    def _utterance(self, epoch: int, item: int) -> Batch:
        corpus, rows = self.inputs.corpus, self.utterances.rows_of(epoch, item)
        batch, pieces = Batch({}, []), []
        for row in rows:
            try:
                pieces.append(self._frames_and_labels(row))
                batch.cut_ids.append(corpus.cut_id(row))
            except AudioError as error:
                batch.skipped[corpus.cut_id(row)] = error.cause
        if not pieces:
            return batch
        labels = np.concatenate([labels for _, labels in pieces])
        rng = keyed_rng(self.seed, "crop", epoch, int(corpus.id_hashes[rows[0]]))
        start = int(rng.integers(max(0, len(labels) - self.crop_frames) + 1))
        labels, splice = labels[start : start + self.crop_frames], Splice(self.inputs)
        for frames, _ in pieces:
            splice.add(frames, start, start + self.crop_frames)
            start -= len(frames)
        arrays = splice.corrupt(self.corruption, rng, _MIN_SPANS)
        mask = arrays["frame_mask"][0]
        scored = np.arange(len(mask)) if self.unmasked_weight else np.flatnonzero(mask)
        weights = np.where(mask[scored], self.masked_weight, self.unmasked_weight).astype(np.float32)
        return replace(batch, arrays=arrays | {"scored": scored, "labels": labels[scored], "weights": weights})

    def _frames_and_labels(self, row: int) -> tuple[Frames, Integers]:
        frames = self.inputs.load(row)
        labels = self.labels.get(row)
        # Features of whole windows end a frame or two early; their last label stands for those.
        places = np.minimum(np.arange(len(frames)) * self.labels.rate_hz // FRAME_RATE_HZ, len(labels) - 1)
        return frames, labels[places]


def join(batches: Sequence[Batch]) -> Batch:
    """`scored` counts through all B x T frames, so it changes with both."""
    joined, first_row, scored = Batch.joined(batches), 0, []
    for arrays in filter(None, (batch.arrays for batch in batches)):
        rows, frames = np.divmod(arrays["scored"], arrays["frame_mask"].shape[1])
        scored.append((first_row + rows) * joined.arrays["frame_mask"].shape[1] + frames)
        first_row += len(arrays["frame_mask"])
    if scored:
        joined.arrays["scored"] = np.concatenate(scored)
    return joined
