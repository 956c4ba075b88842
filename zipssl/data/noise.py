"""Choosing the recorded noise to mix into an utterance."""

from pathlib import Path

import numpy as np

from zipssl.audio.input_spec import InputSpec
from zipssl.data.collation import NO_ROW, Arrays
from zipssl.data.corpus import Corpus
from zipssl.data.inputs import InputReader
from zipssl.data.utterance_builder import UtteranceBuilder
from zipssl.data.utterances import rows_within
from zipssl.errors import AudioError, UserError
from zipssl.messages import format_count

_MIXED_SHARE = 0.5
_SNR_RANGE_DB = (10.0, 20.0)


class NoiseSource:
    def __init__(self, cuts_path: Path, spec: InputSpec, cache_bytes: int, on_gpu_path: bool) -> None:
        corpus = Corpus.open(cuts_path)
        self._rows = rows_within(corpus, range(len(corpus)), (2 / spec.rate_hz, np.inf), "noise", [])
        if not len(self._rows):
            raise UserError(f"{cuts_path} holds no noise", "Give the cuts of a corpus such as MUSAN")
        self._inputs = InputReader(corpus, self._rows, spec, cache_bytes, on_gpu_path=on_gpu_path)
        count = format_count(len(self._rows), "cut")
        self.note = f"noise: {count} of {cuts_path}, mixed into {_MIXED_SHARE:.0%} of the utterances"

    def draw(self, speech: UtteranceBuilder, rng: np.random.Generator, skipped: dict[str, str]) -> Arrays:
        """The noise arrays of a batch of this one utterance."""
        clean = {"noise_rows": np.full((1, len(speech)), NO_ROW), "noise_share": np.zeros(1, np.float32)}
        if rng.random() >= _MIXED_SHARE:
            return clean
        row = int(self._rows[rng.integers(len(self._rows))])
        try:
            cut = self._inputs.load(row)
        except AudioError as error:
            skipped[self._inputs.corpus.cut_id(row)] = error.cause
            return clean
        # Start at a random frame, and loop the noise if it is too short.
        start, noise = int(rng.integers(len(cut))), UtteranceBuilder(self._inputs)
        noise.add(cut, start, start + len(speech))
        noise.add(cut, 0, min(start, len(speech) - len(noise)))
        if speech.is_silent or noise.is_silent:
            return clean
        share = np.array([10 ** (-rng.uniform(*_SNR_RANGE_DB) / 10)], np.float32)
        return {"noise": noise.table, "noise_rows": np.resize(noise.rows, (1, len(speech))), "noise_share": share}
