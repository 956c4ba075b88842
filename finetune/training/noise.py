"""Mixing recorded noise into an utterance."""

from pathlib import Path

import numpy as np

from manifests.corpus import Corpus
from manifests.inputs import Frames, Inputs
from manifests.utterances import rows_within
from zipcore.errors import AudioError, UserError
from zipcore.zipformer.config import EncoderConfig

_MIXED_SHARE = 0.5
_SNR_RANGE_DB = (10.0, 20.0)


class Noise:
    def __init__(self, cuts_path: Path, config: EncoderConfig, cache_bytes: int) -> None:
        corpus = Corpus.open(cuts_path)
        self._rows = rows_within(corpus, range(len(corpus)), (0, np.inf), "noise", [])
        if not len(self._rows):
            raise UserError(f"{cuts_path} holds no noise", "Give the cuts of a corpus such as MUSAN")
        self._inputs = Inputs(corpus, self._rows, config, cache_bytes)
        self.note = f"noise: {len(self._rows):,} cuts of {cuts_path}, mixed into {_MIXED_SHARE:.0%} of the utterances"

    def mix(self, speech: Frames, rng: np.random.Generator, skipped: dict[str, str]) -> Frames:
        """Filterbanks are mixed as energies, as lhotse does, so both sides can come from the cache."""
        if rng.random() >= _MIXED_SHARE:
            return speech
        row = int(self._rows[rng.integers(len(self._rows))])
        try:
            noise = self._inputs.load(row)
        except AudioError as error:
            skipped[self._inputs.corpus.cut_id(row)] = error.cause
            return speech
        noise = noise[(rng.integers(len(noise)) + np.arange(len(speech))) % len(noise)].astype(np.float64)
        is_fbank, clean = self._inputs.is_fbank, speech.astype(np.float64)
        speech_power, noise_power = (np.mean(np.exp(x) if is_fbank else x**2) for x in (clean, noise))
        if not (speech_power > 0 and noise_power > 0):
            return speech
        power_gain = speech_power / noise_power / 10 ** (rng.uniform(*_SNR_RANGE_DB) / 10)
        return np.logaddexp(clean, noise + np.log(power_gain)) if is_fbank else clean + noise * np.sqrt(power_gain)
