"""What the sampler and the loader ask of a task's data, and the batches that they get."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zipssl.data.collation import Arrays, collate
from zipssl.data.epoch_order import IntArray, epoch_duration_s
from zipssl.data.sampler import SampledItems, Sampler

Split = Literal["train", "dev"]


@dataclass(frozen=True)
class Batch:
    arrays: Arrays  # empty if every cut was skipped
    cut_ids: list[str]
    skipped: dict[str, str] = field(default_factory=dict)  # cut id -> reason


@dataclass(frozen=True)
class PartSummary:
    """One corpus or language of a mix."""

    name: str
    hours: float
    share: float  # of the audio drawn
    dataset: "Dataset"


class Dataset(ABC):
    """One split. Items are numbered within an epoch, and neighbouring numbers have similar lengths."""

    @property
    def mixes_lengths(self) -> bool:
        """Whether to shuffle fully. Otherwise an update holds utterances of similar length, to save padding."""
        return False

    @abstractmethod
    def count(self, epoch: int) -> int: ...

    @abstractmethod
    def lengths(self, epoch: int, items: IntArray) -> IntArray:
        """In samples at 16 kHz, as the model will see them."""

    @abstractmethod
    def load_item(self, epoch: int, item: int) -> Batch:
        """Runs in loader processes, with numpy alone. The result depends only on the arguments."""

    @abstractmethod
    def make_inputs(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The encoder's inputs, from a batch's arrays on the training device."""

    @abstractmethod
    def sample_fbank(self) -> NDArray[np.float32]:
        """(N, 80) frames from all over the corpus for the front end's normalisation, or none if it reads samples."""

    def epoch_s(self) -> float:
        return epoch_duration_s(self)

    def sampler(
        self, seed: int, batch_s: float, num_epochs: int | None = None, num_updates: int | None = None
    ) -> Sampler:
        return Sampler(self, seed, batch_s, num_epochs, num_updates)

    def summaries(self) -> list[PartSummary]:
        """Empty without a mix."""
        return []

    def named_items(self) -> dict[str, IntArray]:
        """All of the first epoch, by the part of the mix that they are from; under "" without a mix."""
        return {"": np.arange(self.count(0))}

    def load(self, sampled: SampledItems) -> Batch:
        return self.join([self.load_item(epoch, item) for epoch, item in sampled.pairs()])

    def join(self, batches: Sequence[Batch]) -> Batch:
        """One batch of all their rows, so that several workers can share a large micro-batch."""
        return Batch(
            collate([batch.arrays for batch in batches]),
            [cut_id for batch in batches for cut_id in batch.cut_ids],
            {cut_id: reason for batch in batches for cut_id, reason in batch.skipped.items()},
        )

    def heaviest_items(self) -> list[IntArray]:
        """A few sets of items. A micro-batch filled from one of them needs as much memory as any."""
        return [np.arange(max(0, self.count(0) - 4), self.count(0))]
