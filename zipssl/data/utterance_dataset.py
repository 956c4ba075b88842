"""The part of a dataset that every task shares: utterances of a corpus, read and augmented for one encoder."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zipssl.data.augmentation import make_inputs
from zipssl.data.dataset import Batch, Dataset
from zipssl.data.epoch_order import IntArray
from zipssl.data.inputs import InputReader
from zipssl.data.masking import AugmentConfig
from zipssl.data.utterances import Utterances
from zipssl.errors import AudioError


@dataclass(frozen=True)
class UtteranceDataset(Dataset):
    utterances: Utterances
    inputs: InputReader
    augment: AugmentConfig
    num_channels: int  # the width of the channel masks
    seed: int

    def count(self, epoch: int) -> int:
        return self.utterances.count(epoch)

    def lengths(self, epoch: int, items: IntArray) -> IntArray:
        rows, owners = self.utterances.members(epoch, items)
        frames = np.bincount(owners, self.num_frames(epoch, rows), len(items))
        return frames.astype(np.int64) * self.inputs.spec.hop_samples

    def num_frames(self, epoch: int, rows: IntArray) -> IntArray:
        return self.inputs.num_frames(rows)

    def make_inputs(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return make_inputs(tensors, self.inputs.spec)

    def sample_fbank(self) -> NDArray[np.float32]:
        return self.inputs.sample_fbank()

    def read(self, row: int, batch: Batch, speed: float = 1.0) -> np.ndarray | None:
        """The cut's frames, or None if it cannot be read. Either way it is listed in `batch`."""
        cut_id = self.inputs.corpus.cut_id(row)
        try:
            frames = self.inputs.load(row, speed)
        except AudioError as error:
            batch.skipped[cut_id] = error.cause
            return None
        batch.cut_ids.append(cut_id)
        return frames
