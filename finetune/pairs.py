"""Transcribed cuts with their tokens, less those whose transcript cannot fit their audio."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from zipssl.asr.config import HeadSettings, min_frames
from zipssl.asr.tokens import Tokenizer
from zipssl.data.corpus import Corpus
from zipssl.data.epoch_order import IntArray
from zipssl.data.inputs import count_frames
from zipssl.data.utterances import describe_rows, total_duration_s
from zipssl.errors import UserError
from zipssl.messages import format_count, format_examples
from zipssl.models.config import EncoderConfig

SPEEDS = (0.9, 1.0, 1.1)


@dataclass(frozen=True)
class Pairs:
    rows: IntArray
    offsets: IntArray  # of each row's tokens
    tokens: NDArray[np.int32]
    is_tight: NDArray[np.bool_]  # fits at its own speed, but not at the fastest

    def tokens_of(self, row: int) -> NDArray[np.int32]:
        index = np.searchsorted(self.rows, row)
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]


@dataclass(frozen=True)
class PairRule:
    tokenizer: Tokenizer
    heads: HeadSettings
    config: EncoderConfig
    max_dropped_share: float

    def input_frames_for(self, tokens: Sequence[int]) -> int:
        """The fewest frames of the front end that give these tokens a finite loss."""
        return (min_frames(tokens, self.heads) - 1) * self.config.output_downsampling_factor + 1

    def dropped_share(self, corpus: Corpus, rows: IntArray, texts: Sequence[str]) -> float:
        fits = self._fit(corpus, rows, texts)[2]
        return total_duration_s(corpus, rows[~fits]) / total_duration_s(corpus, rows)

    def select(
        self, corpus: Corpus, rows: IntArray, texts: Sequence[str], fastest: float, split: str, notes: list[str]
    ) -> Pairs:
        encoded, needed, fits = self._fit(corpus, rows, texts)
        is_tight = fits & (count_frames(corpus.num_samples[rows], self.config.input_spec, fastest) < needed)
        if not fits.all():
            notes.append(self._report(corpus, rows, fits, split))
        if num_tight := is_tight.sum():
            notes.append(f"{split}: never sped up, as the transcript would not fit: {format_count(num_tight, 'cut')}")
        kept = [tokens for tokens, is_kept in zip(encoded, fits, strict=True) if is_kept]
        offsets = np.cumsum([0, *map(len, kept)])
        return Pairs(rows[fits], offsets, np.concatenate([np.zeros(0, np.int32), *kept]), is_tight[fits])

    def _fit(
        self, corpus: Corpus, rows: IntArray, texts: Sequence[str]
    ) -> tuple[list[NDArray[np.int32]], IntArray, NDArray[np.bool_]]:
        """Each cut's tokens, the frames that they need, and whether it has that many."""
        encoded = [np.array(self.tokenizer.encode(text), np.int32) for text in texts]
        needed = np.array([self.input_frames_for(tokens.tolist()) for tokens in encoded], np.int64)
        return encoded, needed, count_frames(corpus.num_samples[rows], self.config.input_spec) >= needed

    def _report(self, corpus: Corpus, rows: IntArray, fits: NDArray[np.bool_], split: str) -> str:
        dropped = rows[~fits]
        share = total_duration_s(corpus, dropped) / total_duration_s(corpus, rows)
        text = (
            f"{describe_rows(corpus, dropped)}, or {share:.1%} of the audio, with more tokens than CTC has frames for "
            f"at {1 / self.config.output_frame_s:g} Hz: {format_examples(dropped, corpus.cut_id)}"
        )
        # Only train can stop the run: one cut may be a large share of a small dev set, and dev changes no weight.
        if split == "train" and (share > self.max_dropped_share or not fits.any()):
            remedies = ["--output-rate 50"] * (self.config.output_downsampling_factor > 1)
            remedies += ["longer tokens (--tokens bpe, or a larger --vocab-size)", "--use-transducer 1 without CTC"]
            raise UserError(
                f"the {split} cuts hold {text}",
                f"Check that the transcripts belong to the audio; try {', or '.join(remedies)}; "
                "or go on without those cuts with --max-dropped-share 1",
            )
        return f"{'warning: ' * (share > self.max_dropped_share)}{split}: dropped {text}"
