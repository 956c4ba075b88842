"""Fine-tuning examples: an utterance at one of three speeds, with noise and masks, and its tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finetune.training.noise import Noise
from finetune.training.pairs import PairRule, Pairs
from manifests.inputs import Inputs, count_frames
from manifests.splice import Splice
from manifests.utterances import SHORT_S, Utterances
from zipcore.errors import AudioError
from zipcore.keys import keyed_rng, keyed_seed
from zipcore.masking import Corruption
from zipcore.rates import FRAME_HOP_SAMPLES, SAMPLE_RATE
from zipcore.training.order import Integers
from zipcore.training.planner import Draws
from zipcore.training.task import Batch

_LONGEST_PAUSE_FRAMES = 16


@dataclass(frozen=True)
class Examples:
    """One split, as the loop's `Items`."""

    pairs: Pairs
    rule: PairRule
    utterances: Utterances
    inputs: Inputs
    speeds: tuple[float, ...]
    corruption: Corruption
    noise: Noise | None
    seed: int
    pause_prob: float = 0.0

    def count(self, epoch: int) -> int:
        return self.utterances.count(epoch)

    def lengths(self, epoch: int, items: Integers) -> Integers:
        rows, owners = self.utterances.members(epoch, items)
        frames = count_frames(self.inputs.corpus.num_samples[rows], self.speeds_of(epoch, rows))
        frames += self.pauses_of(epoch, rows).sum(axis=1)
        return np.bincount(owners, frames, len(items)).astype(np.int64) * FRAME_HOP_SAMPLES

    def speeds_of(self, epoch: int, rows: Integers) -> NDArray[np.float64]:
        """Each cut takes the speeds in turn, from a start of its own."""
        count = len(self.speeds)
        turns = (self.inputs.corpus.id_hashes[rows] % np.uint64(count)).astype(np.int64) + (epoch + self.seed) % count
        speeds = np.array(self.speeds)[turns % count]
        return np.where(self.pairs.is_tight[np.searchsorted(self.pairs.rows, rows)], np.minimum(speeds, 1), speeds)

    def pauses_of(self, epoch: int, rows: Integers) -> Integers:
        """(rows, 2): frames of silence before and after. Short clips come tightly trimmed, and real files do not."""
        corpus = self.inputs.corpus
        mixed = corpus.id_hashes[rows] * np.uint64(keyed_seed(self.seed, "pause", epoch) | 1)
        draws = (mixed[:, None] >> np.array([56, 48], np.uint64) & np.uint64(255)).astype(np.int64)
        is_short = corpus.num_samples[rows, None] < SHORT_S * SAMPLE_RATE
        return np.where(is_short & (draws < 256 * self.pause_prob), 1 + draws % _LONGEST_PAUSE_FRAMES, 0)

    def load(self, draws: Draws) -> Batch:
        return Batch.joined([self._utterance(epoch, item) for epoch, item in draws.pairs()])

    def _utterance(self, epoch: int, item: int) -> Batch:
        corpus, rows = self.inputs.corpus, self.utterances.rows_of(epoch, item)
        rng = keyed_rng(self.seed, "augment", epoch, int(corpus.id_hashes[rows[0]]))
        speeds, pauses = self.speeds_of(epoch, np.array(rows)).tolist(), self.pauses_of(epoch, np.array(rows)).tolist()
        batch, splice, texts = Batch({}, []), Splice(self.inputs), []
        for row, speed, (before, after) in zip(rows, speeds, pauses, strict=True):
            try:
                splice.add_between_pauses(self.inputs.load(row, speed), before, after, rng)
                texts.append(self.pairs.tokens_of(row))
                batch.cut_ids.append(corpus.cut_id(row))
            except AudioError as error:
                batch.skipped[corpus.cut_id(row)] = error.cause
        if not texts:
            return batch
        tokens = np.concatenate(texts, dtype=np.int64)
        # Clips that each just fit may, once joined, need a frame more for a blank or for rounding.
        if len(texts) > 1 and (missing := self.rule.input_frames_for(tokens.tolist()) - len(splice)) > 0:
            splice.rows = np.pad(splice.rows, (0, missing), mode="edge")
        if self.noise:
            batch.arrays.update(self.noise.draw(splice, rng, batch.skipped))
        batch.arrays.update(splice.corrupt(self.corruption, rng))
        batch.arrays.update(tokens=tokens[None], token_lengths=np.array([len(tokens)]))
        return batch
