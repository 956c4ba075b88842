"""A cut as the encoder's input, in whole frames of the front end, so that crops, joins and labels count alike."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from zipssl.audio.fbank import fbank
from zipssl.audio.input_spec import InputSpec
from zipssl.audio.io import resample
from zipssl.audio.rates import FBANK_HOP_SAMPLES, NUM_MEL_BINS, SAMPLE_RATE
from zipssl.data.corpus import Corpus
from zipssl.data.epoch_order import IntArray
from zipssl.data.feature_cache import FeatureCache, cache_size_bytes
from zipssl.data.utterances import RowIndices, total_duration_s
from zipssl.errors import AudioError
from zipssl.messages import format_bytes
from zipssl.rng import keyed_seed

_STATISTICS_CUTS, _STATISTICS_FRAMES = 64, 250
_LARGEST_ENERGY = 1e34  # of a cut's samples; a filterbank's fp32 arithmetic cannot overflow below it


def count_frames(num_samples: IntArray, spec: InputSpec, speed: float | NDArray[np.float64] = 1.0) -> IntArray:
    return (num_samples / speed // spec.hop_samples).astype(np.int64)


def cache_bytes_needed(corpus: Corpus, rows: RowIndices, speeds: Sequence[float] = (1.0,)) -> int:
    fbank_frames = total_duration_s(corpus, rows) * SAMPLE_RATE / FBANK_HOP_SAMPLES
    return sum(cache_size_bytes(len(rows), int(fbank_frames / speed)) for speed in speeds)


class InputReader:
    def __init__(
        self,
        corpus: Corpus,
        rows: RowIndices,
        spec: InputSpec,
        cache_bytes: int,
        speeds: Sequence[float] = (1.0,),
        *,
        on_gpu_path: bool = False,
    ) -> None:
        self.corpus, self._rows, self.spec = corpus, rows, spec
        self._caches: dict[float, FeatureCache] = {}
        size_bytes = cache_bytes_needed(corpus, rows, speeds)
        # The device's filterbank needs 15 ms more of each excerpt, sent as one extra frame, which 10 ms cannot hold.
        on_device = on_gpu_path and spec.takes_fbank and spec.fbank_per_frame % 2 == 0
        where = " by the training device" if on_device else ""
        self.note = f"features: computed on the fly{where}; a cache would take {format_bytes(size_bytes)}"
        if not spec.takes_fbank:
            self.note = "features: none; the front end reads waveforms"
        elif size_bytes <= cache_bytes and len(rows):
            self._rows = np.asarray(rows)
            for speed in speeds:
                key = keyed_seed(self._rows.tobytes().hex(), str(speed), spec.hop_samples)
                frames = self.num_frames(self._rows, speed) * spec.fbank_per_frame
                self._caches[speed] = FeatureCache(corpus.index_dir, key, frames)
            self.note = f"features: {format_bytes(size_bytes)}, cached in {corpus.index_dir.parent}"
        # Reading the cache is ten times faster than decoding, so it is used on a GPU too.
        self.fbank_on_device = on_device and not self._caches

    def num_frames(self, rows: IntArray, speed: float | NDArray[np.float64] = 1.0) -> IntArray:
        return count_frames(self.corpus.num_samples[rows], self.spec, speed)

    def load(self, row: int, speed: float = 1.0) -> np.ndarray:
        """A row for each frame, of fp16 filterbanks or of fp32 or int16 samples. Raises AudioError."""
        if self.spec.takes_fbank and not self.fbank_on_device:
            return self._fbank(row, speed)
        return self._samples(row, speed, keep_int16=True).reshape(-1, self.spec.hop_samples)

    def sample_fbank(self) -> NDArray[np.float32]:
        pieces: list[np.ndarray] = [np.zeros((0, self.spec.frame_width), np.float32)]
        for index in np.unique(
            np.linspace(0, len(self._rows) - 1, _STATISTICS_CUTS * self.spec.takes_fbank).astype(int)
        ):
            try:
                pieces.append(self._fbank(int(self._rows[index]), 1.0)[:_STATISTICS_FRAMES])
            except AudioError:
                continue
        return np.concatenate(pieces, dtype=np.float32).reshape(-1, NUM_MEL_BINS)

    def _fbank(self, row: int, speed: float) -> np.ndarray:
        """Always rounded to fp16, so that the cache changes no result."""
        cache = self._caches.get(speed)
        entry, stamp = (int(np.searchsorted(self._rows, row)), self.corpus.audio_stamp(row)) if cache else (0, 0)
        features = cache.get(entry, stamp) if cache and stamp else None
        if features is None:
            features = fbank(self._samples(row, speed)).astype(np.float16)
            if cache:
                cache.put(entry, stamp, features)
        return features.reshape(-1, self.spec.frame_width)

    def _samples(self, row: int, speed: float, keep_int16: bool = False) -> np.ndarray:
        wanted = int(self.corpus.num_samples[row] / speed // self.spec.hop_samples) * self.spec.hop_samples
        samples = self.corpus.load_audio(row, keep_int16=keep_int16 and speed == 1)
        if samples.dtype == np.int16:
            return samples[:wanted]
        samples = resample(samples, SAMPLE_RATE * speed, SAMPLE_RATE)[:wanted]
        with np.errstate(over="ignore", invalid="ignore"):
            if self.spec.takes_fbank and not samples @ samples < _LARGEST_ENERGY:
                raise AudioError(f"{self.corpus.audio_path(row)} holds samples far outside -1 to 1", "Replace the file")
        return np.pad(samples, (0, wanted - len(samples))) if len(samples) < wanted else samples
