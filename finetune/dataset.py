"""Fine-tuning examples: an utterance at one of three speeds, with noise and masks, and its tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finetune.pairs import PairRule, Pairs
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.dataset import Batch
from zipssl.data.epoch_order import IntArray
from zipssl.data.noise import NoiseSource, draw_noise
from zipssl.data.utterance_builder import UtteranceBuilder
from zipssl.data.utterance_dataset import UtteranceDataset
from zipssl.data.utterances import SHORT_S
from zipssl.rng import keyed_rng, keyed_seed

_LONGEST_PAUSE_FRAMES = 16


@dataclass(frozen=True)
class AsrDataset(UtteranceDataset):
    pairs: Pairs
    rule: PairRule
    speeds: tuple[float, ...]
    noise: NoiseSource | None = None
    pause_prob: float = 0.0

    def num_frames(self, epoch: int, rows: IntArray) -> IntArray:
        return self.inputs.num_frames(rows, self.speeds_of(epoch, rows)) + self.pauses_of(epoch, rows).sum(axis=1)

    def heaviest_items(self) -> list[IntArray]:
        """The longest, those with the most tokens, and those with the most tokens a second."""
        items = np.arange(self.count(0))
        rows, owners = self.utterances.members(0, items)
        tokens = np.bincount(owners, np.diff(self.pairs.offsets)[np.searchsorted(self.pairs.rows, rows)])
        lengths = self.lengths(0, items)
        return [np.argsort(cost)[-2:] for cost in (lengths, tokens, tokens / lengths)]

    def speeds_of(self, epoch: int, rows: IntArray) -> NDArray[np.float64]:
        """Each cut cycles through the speeds from epoch to epoch, starting at one chosen by its id."""
        count = len(self.speeds)
        turns = (self.inputs.corpus.id_hashes[rows] % np.uint64(count)).astype(np.int64) + (epoch + self.seed) % count
        speeds = np.array(self.speeds)[turns % count]
        return np.where(self.pairs.is_tight[np.searchsorted(self.pairs.rows, rows)], np.minimum(speeds, 1), speeds)

    def pauses_of(self, epoch: int, rows: IntArray) -> IntArray:
        """(rows, 2): frames of silence to add before and after short clips, which corpora trim more than users do."""
        corpus = self.inputs.corpus
        mixed = corpus.id_hashes[rows] * np.uint64(keyed_seed(self.seed, "pause", epoch) | 1)
        draws = (mixed[:, None] >> np.array([56, 48], np.uint64) & np.uint64(255)).astype(np.int64)
        is_short = corpus.num_samples[rows, None] < SHORT_S * SAMPLE_RATE
        return np.where(is_short & (draws < 256 * self.pause_prob), 1 + draws % _LONGEST_PAUSE_FRAMES, 0)

    def load_item(self, epoch: int, item: int) -> Batch:
        corpus, rows = self.inputs.corpus, self.utterances.rows_of(epoch, item)
        rng = keyed_rng(self.seed, "augment", epoch, int(corpus.id_hashes[rows[0]]))
        speeds, pauses = self.speeds_of(epoch, np.array(rows)).tolist(), self.pauses_of(epoch, np.array(rows)).tolist()
        batch, builder, texts = Batch({}, []), UtteranceBuilder(self.inputs), []
        for row, speed, (before, after) in zip(rows, speeds, pauses, strict=True):
            if (frames := self.read(row, batch, speed)) is not None:
                builder.add_between_pauses(frames, before, after, rng)
                texts.append(self.pairs.tokens_of(row))
        if not texts:
            return batch
        tokens = np.concatenate(texts, dtype=np.int64)
        # Clips that each just fit may, once joined, need a frame more for a blank or for rounding.
        if len(texts) > 1 and (missing := self.rule.input_frames_for(tokens.tolist()) - len(builder)) > 0:
            builder.rows = np.pad(builder.rows, (0, missing), mode="edge")
        if self.noise:
            batch.arrays.update(draw_noise([self.noise], builder, rng, batch.skipped))
        batch.arrays.update(builder.build(self.augment, self.num_channels, rng))
        batch.arrays.update(tokens=tokens[None], token_lengths=np.array([len(tokens)]))
        return batch
