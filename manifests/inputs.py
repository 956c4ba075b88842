"""A cut as the encoder's input, in whole 20 ms frames, so that crops, joins and labels all count alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from manifests.corpus import Corpus
from manifests.feature_cache import FeatureCache, audio_stamp, cache_size_bytes
from manifests.utterances import Rows, hours_of
from zipcore.audio import resample
from zipcore.errors import AudioError
from zipcore.features import fbank
from zipcore.keys import keyed_seed
from zipcore.messages import format_bytes
from zipcore.rates import FRAME_HOP_SAMPLES, FRAME_RATE_HZ, NUM_MEL_BINS, SAMPLE_RATE
from zipcore.zipformer.config import FBANK_FRAMES_PER_FRAME, EncoderConfig

Frames = NDArray[Any]  # (frames, 160): pairs of filterbank frames; or (frames, 320): samples, fp32 or int16
_STATISTICS_CUTS, _STATISTICS_FRAMES = 64, 250
_LARGEST_ENERGY = 1e34  # of a cut's samples; a filterbank's fp32 arithmetic cannot overflow below it


def count_frames(num_samples: Any, speed: Any = 1.0) -> Any:
    return (num_samples / speed // FRAME_HOP_SAMPLES).astype(np.int64)


class Inputs:
    def __init__(
        self,
        corpus: Corpus,
        rows: Rows,
        config: EncoderConfig,
        cache_bytes: int,
        speeds: Sequence[float] = (1.0,),
        *,
        on_gpu_path: bool = False,
    ) -> None:
        self.corpus, self._rows, self.config = corpus, rows, config
        self.is_fbank = config.frontend == "fbank"
        self._caches: dict[float, FeatureCache] = {}
        fbank_frames = hours_of(corpus, rows) * 3600 * FRAME_RATE_HZ * FBANK_FRAMES_PER_FRAME
        size_bytes = sum(cache_size_bytes(len(rows), int(fbank_frames / speed)) for speed in speeds)
        where = " by the training device" if on_gpu_path else ""
        self.note = f"features: computed on the fly{where}; a cache would take {format_bytes(size_bytes)}"
        if not self.is_fbank:
            self.note = "features: none; the front end reads waveforms"
        elif size_bytes <= cache_bytes and len(rows):
            self._rows = np.asarray(rows)
            for speed in speeds:
                frames = count_frames(corpus.num_samples[self._rows], speed) * FBANK_FRAMES_PER_FRAME
                key = keyed_seed(self._rows.tobytes().hex(), str(speed))
                self._caches[speed] = FeatureCache(corpus.index_dir, key, frames)
            self.note = f"features: {format_bytes(size_bytes)}, cached in {corpus.index_dir.parent}"
        # Reading the cache is ten times faster than decoding. And on a CPU the loaders' cores are as good as any.
        self.ships_samples = self.is_fbank and on_gpu_path and not self._caches

    def load(self, row: int, speed: float = 1.0) -> Frames:
        """Raises AudioError."""
        if self.is_fbank and not self.ships_samples:
            return self._fbank(row, speed)
        return self._samples(row, speed, keep_int16=True).reshape(-1, FRAME_HOP_SAMPLES)

    def sample_fbank(self) -> NDArray[np.float32]:
        """(N, 80) frames from all over the corpus, for the front end's statistics. Unreadable cuts are passed over."""
        pieces: list[Frames] = [np.zeros((0, FBANK_FRAMES_PER_FRAME * NUM_MEL_BINS), np.float32)]
        for index in np.unique(np.linspace(0, len(self._rows) - 1, _STATISTICS_CUTS * self.is_fbank).astype(int)):
            try:
                pieces.append(self._fbank(int(self._rows[index]), 1.0)[:_STATISTICS_FRAMES])
            except AudioError:
                continue
        return np.concatenate(pieces, dtype=np.float32).reshape(-1, NUM_MEL_BINS)

    def _fbank(self, row: int, speed: float) -> Frames:
        """Always rounded to fp16, so that the cache changes no result."""
        cache = self._caches.get(speed)
        entry, stamp = (
            (int(np.searchsorted(self._rows, row)), audio_stamp(self.corpus.audio_path(row))) if cache else (0, 0)
        )
        features = cache.get(entry, stamp) if cache and stamp else None
        if features is None:
            features = fbank(self._samples(row, speed)).astype(np.float16)
            if cache:
                cache.put(entry, stamp, features)
        return features.reshape(-1, FBANK_FRAMES_PER_FRAME * NUM_MEL_BINS)

    def _samples(self, row: int, speed: float, keep_int16: bool = False) -> NDArray[Any]:
        wanted = int(count_frames(self.corpus.num_samples[row], speed)) * FRAME_HOP_SAMPLES
        samples = self.corpus.load_audio(row, keep_int16=keep_int16 and speed == 1)
        if samples.dtype == np.int16:
            return samples[:wanted]
        samples = resample(samples, SAMPLE_RATE * speed, SAMPLE_RATE)[:wanted]
        with np.errstate(over="ignore", invalid="ignore"):
            if self.is_fbank and not samples @ samples < _LARGEST_ENERGY:
                raise AudioError(f"{self.corpus.audio_path(row)} holds samples far outside -1 to 1", "Replace the file")
        return np.pad(samples, (0, wanted - len(samples))) if len(samples) < wanted else samples
