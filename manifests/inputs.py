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
from zipcore.features import POWER_FLOOR, fbank
from zipcore.keys import keyed_seed
from zipcore.masking import Corruption
from zipcore.messages import format_bytes
from zipcore.rates import FRAME_HOP_SAMPLES, FRAME_RATE_HZ, NUM_MEL_BINS, SAMPLE_RATE
from zipcore.zipformer.config import FBANK_FRAMES_PER_FRAME, WAVEFORM_WINDOW_SAMPLES, EncoderConfig

Frames = NDArray[np.floating]  # (frames, 160): pairs of filterbank frames; or (frames, 320): samples
_STATISTICS_CUTS, _STATISTICS_FRAMES = 64, 250
_NOISE_NATS = 0.5  # how much a band of steady noise varies from frame to frame


def count_frames(num_samples: Any, speed: Any = 1.0) -> Any:
    return (num_samples / speed // FRAME_HOP_SAMPLES).astype(np.int64)


class Inputs:
    def __init__(
        self, corpus: Corpus, rows: Rows, config: EncoderConfig, cache_bytes: int, speeds: Sequence[float] = (1.0,)
    ) -> None:
        self.corpus, self._rows, self._config = corpus, rows, config
        self.is_fbank = config.frontend == "fbank"
        self._caches: dict[float, FeatureCache] = {}
        fbank_frames = hours_of(corpus, rows) * 3600 * FRAME_RATE_HZ * FBANK_FRAMES_PER_FRAME
        size_bytes = sum(cache_size_bytes(len(rows), int(fbank_frames / speed)) for speed in speeds)
        self.note = f"features: computed on the fly; a cache would take {format_bytes(size_bytes)}"
        if not self.is_fbank:
            self.note = "features: none; the front end reads waveforms"
        elif size_bytes <= cache_bytes and len(rows):
            self._rows = np.asarray(rows)
            for speed in speeds:
                frames = count_frames(corpus.num_samples[self._rows], speed) * FBANK_FRAMES_PER_FRAME
                key = keyed_seed(self._rows.tobytes().hex(), str(speed))
                self._caches[speed] = FeatureCache(corpus.index_dir, key, frames)
            self.note = f"features: {format_bytes(size_bytes)}, cached in {corpus.index_dir.parent}"

    def load(self, row: int, speed: float = 1.0) -> Frames:
        """Raises AudioError. Filterbanks are always rounded to fp16, so that the cache changes no result."""
        if not self.is_fbank:
            return self._samples(row, speed).reshape(-1, FRAME_HOP_SAMPLES)
        cache = self._caches.get(speed)
        entry, stamp = (
            (int(np.searchsorted(self._rows, row)), audio_stamp(self.corpus.audio_path(row))) if cache else (0, 0)
        )
        features = cache.get(entry, stamp) if cache and stamp else None
        if features is None:
            with np.errstate(over="ignore", invalid="ignore"):
                features = fbank(self._samples(row, speed)).astype(np.float16)
            if not np.isfinite(features).all():
                raise AudioError(f"{self.corpus.audio_path(row)} holds samples far outside -1 to 1", "Replace the file")
            if cache:
                cache.put(entry, stamp, features)
        return features.reshape(-1, FBANK_FRAMES_PER_FRAME * NUM_MEL_BINS)

    def sample_fbank(self) -> NDArray[np.float32]:
        """(N, 80) frames from all over the corpus, for the front end's statistics. Unreadable cuts are passed over."""
        pieces: list[Frames] = [np.zeros((0, FBANK_FRAMES_PER_FRAME * NUM_MEL_BINS), np.float32)]
        for index in np.unique(np.linspace(0, len(self._rows) - 1, _STATISTICS_CUTS * self.is_fbank).astype(int)):
            try:
                pieces.append(self.load(int(self._rows[index]))[:_STATISTICS_FRAMES])
            except AudioError:
                continue
        return np.concatenate(pieces, dtype=np.float32).reshape(-1, NUM_MEL_BINS)

    def between_pauses(self, frames: Frames, before: int, after: int, rng: np.random.Generator) -> Frames:
        """Add frames of silence: digital, or as loud as the clip's quietest frame, or anything between."""
        if not before + after:
            return frames
        loudness, shape = float(np.clip(rng.uniform(-0.5, 1.5), 0, 1)), (before + after, frames.shape[1])
        if self.is_fbank:
            floor, quietest = np.log(POWER_FLOOR), frames[frames.sum(axis=1, dtype=np.float32).argmin()]
            pause = np.maximum(floor, floor + loudness * (quietest - floor + rng.normal(0, _NOISE_NATS, shape)))
        else:
            pause = rng.normal(0, loudness * frames.std(axis=1).min(), shape)
        return np.concatenate([pause[:before], frames, pause[before:]], dtype=np.float32)

    def corrupt(
        self, frames: Frames, corruption: Corruption, rng: np.random.Generator, min_spans: int = 0
    ) -> dict[str, NDArray[Any]]:
        """One utterance's input and masks, for `collate`."""
        utterance: dict[str, NDArray[Any]] = {"frame_mask": corruption.frame_mask(len(frames), rng, min_spans)}
        if corruption.mask_channel_prob:
            utterance["channel_mask"] = corruption.channel_mask(self._config.encoder_dim[0], rng)
        values = frames.astype(np.float32, copy=False)
        if self.is_fbank:
            return utterance | {"inputs": corruption.distort(values.reshape(-1, NUM_MEL_BINS), rng)}
        # The last frame's window reaches a little past its hop.
        return utterance | {"inputs": np.pad(values.reshape(-1), (0, WAVEFORM_WINDOW_SAMPLES - FRAME_HOP_SAMPLES))}

    def _samples(self, row: int, speed: float) -> NDArray[np.float32]:
        wanted = int(count_frames(self.corpus.num_samples[row], speed)) * FRAME_HOP_SAMPLES
        samples = resample(self.corpus.load_audio(row), SAMPLE_RATE * speed, SAMPLE_RATE)[:wanted]
        return np.pad(samples, (0, wanted - len(samples))) if len(samples) < wanted else samples


def collate(utterances: Sequence[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    """Stack each entry, padded with zeros, and add `input_lengths`."""
    arrays = {"input_lengths": np.array([len(utterance["inputs"]) for utterance in utterances])}
    for name, first in utterances[0].items():
        longest = max(len(utterance[name]) for utterance in utterances)
        arrays[name] = np.zeros((len(utterances), longest, *first.shape[1:]), first.dtype)
        for padded, utterance in zip(arrays[name], utterances, strict=True):
            padded[: len(utterance[name])] = utterance[name]
    return arrays
