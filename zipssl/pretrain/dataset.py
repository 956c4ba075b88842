"""Pretraining examples: crops of the input with their labels, and a mask for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.dataset import Batch
from zipssl.data.epoch_order import IntArray
from zipssl.data.labels.store import LabelStore
from zipssl.data.masking import AugmentConfig
from zipssl.data.noise import NoiseSource, draw_noise
from zipssl.data.utterance_builder import UtteranceBuilder
from zipssl.data.utterance_dataset import UtteranceDataset
from zipssl.errors import AudioError
from zipssl.rng import keyed_rng

_MIN_SPANS = 2


@dataclass(frozen=True)
class PretrainDataset(UtteranceDataset):
    labels: LabelStore
    crop_frames: int
    masked_weight: float = 1.0
    unmasked_weight: float = 0.0
    noises: tuple[NoiseSource, ...] = ()  # the labels stay those of the clean audio

    def for_validation(self) -> "PretrainDataset":
        return replace(self, augment=AugmentConfig(self.augment.mask_prob, self.augment.mask_length), seed=0)

    def lengths(self, epoch: int, items: IntArray) -> IntArray:
        return np.minimum(super().lengths(epoch, items), self.crop_frames * self.inputs.spec.hop_samples)

    def load_item(self, epoch: int, item: int) -> Batch:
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
        labels, builder = labels[start : start + self.crop_frames], UtteranceBuilder(self.inputs)
        for frames, _ in pieces:
            builder.add(frames, start, start + self.crop_frames)
            start -= len(frames)
        arrays = builder.build(self.augment, self.num_channels, rng, _MIN_SPANS)
        if self.noises:
            arrays |= draw_noise(self.noises, builder, self._noise_rng(epoch, rows), batch.skipped)
        mask = arrays["frame_mask"][0]
        scored = np.arange(len(mask)) if self.unmasked_weight else np.flatnonzero(mask)
        weights = np.where(mask[scored], self.masked_weight, self.unmasked_weight).astype(np.float32)
        return replace(batch, arrays=arrays | {"scored": scored, "labels": labels[scored], "weights": weights})

    def join(self, batches: Sequence[Batch]) -> Batch:
        """`scored` indexes the flattened B x T frames, so it must be recomputed for the new B and T."""
        joined, first_row, scored = super().join(batches), 0, []
        for arrays in filter(None, (batch.arrays for batch in batches)):
            rows, frames = np.divmod(arrays["scored"], arrays["frame_mask"].shape[1])
            scored.append((first_row + rows) * joined.arrays["frame_mask"].shape[1] + frames)
            first_row += len(arrays["frame_mask"])
        if scored:
            joined.arrays["scored"] = np.concatenate(scored)
        return joined

    def _noise_rng(self, epoch: int, rows: list[int]) -> np.random.Generator:
        """A stream of its own, so that noise changes no crop or mask."""
        return keyed_rng(self.seed, "noise", epoch, int(self.inputs.corpus.id_hashes[rows[0]]))

    def _frames_and_labels(self, row: int) -> tuple[np.ndarray, IntArray]:
        frames, labels = self.inputs.load(row), self.labels.get(row)
        indices = np.arange(len(frames)) * self.inputs.spec.hop_samples * self.labels.rate_hz // SAMPLE_RATE
        # Labels from features without edge padding end a frame or two early, so the last one is repeated.
        return frames, labels[np.minimum(indices, len(labels) - 1)]
