"""Several datasets as one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zipssl.data.corpus import Corpus
from zipssl.data.dataset import Batch, Dataset, PartSummary
from zipssl.data.epoch_order import IntArray
from zipssl.data.inputs import cache_bytes_needed
from zipssl.data.mix_sampler import MixSampler
from zipssl.data.mix_settings import MixSettings
from zipssl.data.sampler import Sampler
from zipssl.data.shares import Portion, divide, fingerprint_of, with_shares
from zipssl.data.utterance_dataset import UtteranceDataset
from zipssl.data.utterances import RowIndices


@dataclass(frozen=True)
class MixPart:
    portion: Portion
    dataset: UtteranceDataset
    share: float  # of the audio drawn; 0 in dev


@dataclass(frozen=True)
class Mix(Dataset):
    """Items are numbered by `numbers`, with gaps, since each part has its own count and is in its own epoch."""

    parts: tuple[MixPart, ...]

    def numbers(self, part: int, items: IntArray) -> IntArray:
        return items * len(self.parts) + part

    def count(self, epoch: int) -> int:
        return sum(part.dataset.count(epoch) for part in self.parts)

    def summaries(self) -> list[PartSummary]:
        return [PartSummary(part.portion.name, part.portion.hours, part.share, part.dataset) for part in self.parts]

    def named_items(self) -> dict[str, IntArray]:
        return {
            part.portion.name: self.numbers(index, np.arange(part.dataset.count(0)))
            for index, part in enumerate(self.parts)
        }

    def lengths(self, epoch: int, items: IntArray) -> IntArray:
        inner, owners = np.divmod(items, len(self.parts))
        lengths = np.zeros(len(items), np.int64)
        for index in np.unique(owners):
            lengths[owners == index] = self.parts[index].dataset.lengths(epoch, inner[owners == index])
        return lengths

    def epoch_s(self) -> float:
        """As much audio as one epoch of every part."""
        return sum(part.dataset.epoch_s() for part in self.parts)

    def sampler(
        self, seed: int, batch_s: float, num_epochs: int | None = None, num_updates: int | None = None
    ) -> Sampler:
        parts = [(part.dataset, part.share) for part in self.parts]
        return MixSampler(parts, self.epoch_s(), seed, batch_s, num_epochs, num_updates)

    def load_item(self, epoch: int, item: int) -> Batch:
        inner, index = divmod(item, len(self.parts))
        return self.parts[index].dataset.load_item(epoch, inner)

    def join(self, batches: Sequence[Batch]) -> Batch:
        return self.parts[0].dataset.join(batches)

    def make_inputs(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return self.parts[0].dataset.make_inputs(tensors)

    def sample_fbank(self) -> NDArray[np.float32]:
        samples = [part.dataset.sample_fbank() for part in self.parts]
        total = max(map(len, samples))
        return np.concatenate(
            [
                frames[np.linspace(0, len(frames) - 1, round(total * part.share) * bool(len(frames))).astype(int)]
                for frames, part in zip(samples, self.parts, strict=True)
            ]
        )

    def heaviest_items(self) -> list[IntArray]:
        return [
            self.numbers(index, items)
            for index, part in enumerate(self.parts)
            for items in part.dataset.heaviest_items()
        ]


def train_parts(datasets: Mapping[str, UtteranceDataset], settings: MixSettings) -> list[MixPart]:
    """`datasets` has one for each corpus, by its name."""
    shared = with_shares(_portions(datasets, settings), settings)
    return [_part(datasets, portion, share) for portion, share in shared]


def dev_dataset(datasets: Mapping[str, UtteranceDataset], settings: MixSettings, is_mix: bool) -> Dataset:
    """In a mix, even a lone dev set is reported under its name."""
    parts = tuple(_part(datasets, portion, 0) for portion in _portions(datasets, settings))
    return Mix(parts) if len(parts) > 1 or (parts and is_mix) else next(iter(datasets.values()))


def as_dataset(parts: Sequence[MixPart]) -> Dataset:
    return Mix(tuple(parts)) if len(parts) > 1 else parts[0].dataset


def cache_budget_bytes(
    budget_bytes: int, corpora: Iterable[tuple[Corpus, RowIndices]], speeds: Sequence[float] = (1.0,)
) -> int:
    """All corpora are cached or none is, because one batch cannot hold both filterbanks and samples."""
    return budget_bytes * (sum(cache_bytes_needed(corpus, rows, speeds) for corpus, rows in corpora) <= budget_bytes)


def identity_of(parts: Sequence[MixPart]) -> dict[str, str | int]:
    """What a resume must not change."""
    cuts = fingerprint_of([(part.portion, part.share) for part in parts])
    return {"cuts": cuts, "cuts_in_use": sum(len(part.portion.rows) for part in parts)}


def _portions(datasets: Mapping[str, UtteranceDataset], settings: MixSettings) -> list[Portion]:
    return divide({name: (each.inputs.corpus, each.utterances.rows) for name, each in datasets.items()}, settings)


def _part(datasets: Mapping[str, UtteranceDataset], portion: Portion, share: float) -> MixPart:
    dataset = datasets[portion.corpus_name]
    if len(portion.rows) < len(dataset.utterances.rows):
        dataset = replace(dataset, utterances=dataset.utterances.with_rows(portion.rows))
    return MixPart(portion, dataset, share)
