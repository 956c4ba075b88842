"""Transcribed cuts with their tokens, less those whose transcript cannot fit their audio."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finetune.heads_config import HeadSettings, min_frames
from finetune.tokens import Tokenizer
from manifests.corpus import Corpus
from manifests.inputs import count_frames
from manifests.utterances import hours_of
from zipcore.errors import UserError
from zipcore.messages import format_duration
from zipcore.rates import FRAME_RATE_HZ
from zipcore.training.order import Integers

SPEEDS = (0.9, 1.0, 1.1)


@dataclass(frozen=True)
class Pairs:
    rows: Integers
    offsets: Integers  # of each row's tokens
    tokens: NDArray[np.int32]
    is_tight: NDArray[np.bool_]  # fits at its own speed, but not at the fastest

    def tokens_of(self, row: int) -> NDArray[np.int32]:
        index = np.searchsorted(self.rows, row)
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]


@dataclass(frozen=True)
class PairRule:
    tokenizer: Tokenizer
    heads: HeadSettings
    downsampling: int
    max_dropped_share: float

    def input_frames_for(self, tokens: Sequence[int]) -> int:
        """The fewest 50 Hz frames that give these tokens a finite loss."""
        return (min_frames(tokens, self.heads) - 1) * self.downsampling + 1

    def dropped_share(self, corpus: Corpus, rows: Integers, texts: Sequence[str]) -> float:
        fits = self._fit(corpus, rows, texts)[2]
        return hours_of(corpus, rows[~fits]) / hours_of(corpus, rows)

    def select(
        self, corpus: Corpus, rows: Integers, texts: Sequence[str], fastest: float, split: str, notes: list[str]
    ) -> Pairs:
        encoded, needed, fits = self._fit(corpus, rows, texts)
        is_tight = fits & (count_frames(corpus.num_samples[rows], fastest) < needed)
        if not fits.all():
            notes.append(self._report(corpus, rows, fits, split))
        if is_tight.any():
            notes.append(f"{split}: {is_tight.sum():,} cuts are never sped up, as their transcripts would not fit")
        kept = [tokens for tokens, is_kept in zip(encoded, fits, strict=True) if is_kept]
        offsets = np.cumsum([0, *map(len, kept)])
        return Pairs(rows[fits], offsets, np.concatenate([np.zeros(0, np.int32), *kept]), is_tight[fits])

    def _fit(
        self, corpus: Corpus, rows: Integers, texts: Sequence[str]
    ) -> tuple[list[NDArray[np.int32]], Integers, NDArray[np.bool_]]:
        """Each cut's tokens, the frames that they need, and whether it has that many."""
        encoded = [np.array(self.tokenizer.encode(text), np.int32) for text in texts]
        needed = np.array([self.input_frames_for(tokens.tolist()) for tokens in encoded], np.int64)
        return encoded, needed, count_frames(corpus.num_samples[rows]) >= needed

    def _report(self, corpus: Corpus, rows: Integers, fits: NDArray[np.bool_], split: str) -> str:
        dropped = rows[~fits]
        hours = hours_of(corpus, dropped)
        share = hours / hours_of(corpus, rows)
        text = (
            f"{hours:.4g} h ({format_duration(hours * 3600)}, {share:.1%}, {len(dropped):,} cuts such as "
            f"{corpus.cut_id(dropped[0])}) whose transcripts need more frames than CTC gets at "
            f"{FRAME_RATE_HZ // self.downsampling} Hz"
        )
        if share > self.max_dropped_share or (split == "train" and not fits.any()):
            remedies = ["--output-rate 50"] * (self.downsampling > 1)
            remedies += ["longer tokens (--tokens bpe, or a larger --vocab-size)", "--use-transducer 1 without CTC"]
            raise UserError(
                f"the {split} cuts hold {text}",
                f"Check that the transcripts belong to the audio; try {', or '.join(remedies)}; "
                "or go on without those cuts with --max-dropped-share 1",
            )
        return f"{split}: dropped {text}"
