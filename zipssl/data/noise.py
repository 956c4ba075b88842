"""Choosing the recorded noise, or the other utterance, to mix into an utterance."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from zipssl.audio.input_spec import InputSpec
from zipssl.data.collation import NO_ROW, Arrays
from zipssl.data.corpus import Corpus
from zipssl.data.inputs import InputReader
from zipssl.data.utterance_builder import UtteranceBuilder
from zipssl.data.utterances import RowIndices, rows_within
from zipssl.errors import AudioError, UserError
from zipssl.messages import format_count


@dataclass(frozen=True)
class NoiseRule:
    """The defaults are fine-tuning's."""

    prob: float = 0.5  # that an utterance gets this noise
    snr_range_db: tuple[float, float] = (10.0, 20.0)
    max_covered_share: float | None = None  # of the utterance, as one stretch of random length; None covers all


@dataclass(frozen=True)
class NoiseSource:
    inputs: InputReader
    rows: RowIndices
    rule: NoiseRule

    @staticmethod
    def open(
        cuts_path: Path, spec: InputSpec, cache_bytes: int, on_gpu_path: bool, rule: NoiseRule = NoiseRule()
    ) -> "NoiseSource":
        corpus = Corpus.open(cuts_path)
        rows = rows_within(corpus, range(len(corpus)), (2 / spec.rate_hz, np.inf), "noise", [])
        if not len(rows):
            raise UserError(f"{cuts_path} holds no noise", "Give the cuts of a corpus such as MUSAN")
        return NoiseSource(InputReader(corpus, rows, spec, cache_bytes, on_gpu_path=on_gpu_path), rows, rule)

    @property
    def note(self) -> str:
        cuts = f"{format_count(len(self.rows), 'cut')} of {self.inputs.corpus.cuts_path}"
        return f"noise: {cuts}, mixed into {self.rule.prob:.0%} of the utterances"

    def arrays_for(self, speech: UtteranceBuilder, row: int, rng: np.random.Generator) -> Arrays:
        """Empty if either side is silent. Raises AudioError."""
        cut, first, count = self.inputs.load(row), 0, len(speech)
        if self.rule.max_covered_share is not None:
            count = 1 + int(rng.integers(max(1, int(self.rule.max_covered_share * len(speech)))))
            first = int(rng.integers(len(speech) - count + 1))
        # Start at a random frame, and loop the noise if it is too short.
        start, noise = int(rng.integers(len(cut))), UtteranceBuilder(self.inputs)
        noise.add(cut, start, start + count)
        noise.add(cut, 0, min(start, count - len(noise)))
        if speech.is_silent or noise.is_silent:
            return {}
        rows = np.full((1, len(speech)), NO_ROW)
        rows[0, first : first + count] = np.resize(noise.rows, count)
        share = 10 ** (-rng.uniform(*self.rule.snr_range_db) / 10) * (count / len(speech))
        return {"noise": noise.table, "noise_rows": rows, "noise_share": np.array([share], np.float32)}


def choose_noise(sources: Sequence[NoiseSource], rng: np.random.Generator) -> tuple[NoiseSource, int] | None:
    """At most one source, and a row of it."""
    draw = rng.random()
    for source in sources:
        if (draw := draw - source.rule.prob) < 0:
            return source, int(source.rows[rng.integers(len(source.rows))])
    return None


def draw_noise(
    sources: Sequence[NoiseSource], speech: UtteranceBuilder, rng: np.random.Generator, skipped: dict[str, str]
) -> Arrays:
    """The noise arrays of a batch of this one utterance."""
    clean = {"noise_rows": np.full((1, len(speech)), NO_ROW), "noise_share": np.zeros(1, np.float32)}
    if not (chosen := choose_noise(sources, rng)):
        return clean
    source, row = chosen
    try:
        return source.arrays_for(speech, row, rng) or clean
    except AudioError as error:
        skipped[source.inputs.corpus.cut_id(row)] = error.cause
        return clean
