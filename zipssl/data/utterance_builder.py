"""One utterance as a loader makes it: excerpts of cuts, and the draws that the device will augment them with."""

import numpy as np

from zipssl.audio.fbank import EDGE_SAMPLES
from zipssl.data.collation import Arrays, collate, to_common_dtype
from zipssl.data.inputs import InputReader
from zipssl.data.masking import AugmentConfig


class UtteranceBuilder:
    """Builds a table and its index, which `zipssl.data.collation` describes."""

    def __init__(self, inputs: InputReader) -> None:
        self._inputs = inputs
        self._chunks: list[np.ndarray] = []
        self._pauses: list[Arrays] = []
        self.rows = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def table(self) -> np.ndarray:
        return self._chunks[0] if len(self._chunks) == 1 else np.concatenate(to_common_dtype(self._chunks))

    @property
    def is_silent(self) -> bool:
        """Always false for filterbanks, whose energies have a floor."""
        return not (self._inputs.spec.takes_fbank or any(chunk.any() for chunk in self._chunks))

    def add(self, cut: np.ndarray, start: int, stop: int) -> None:
        """Append those of the cut's frames that lie in the range."""
        start, stop = max(start, 0), min(stop, len(cut))
        if start < stop:
            self._append(
                _with_edges(cut, start, stop) if self._inputs.fbank_on_device else cut[start:stop], stop - start
            )

    def add_between_pauses(self, cut: np.ndarray, before: int, after: int, rng: np.random.Generator) -> None:
        """Append the whole cut, with so many frames of silence on either side."""
        first, count = len(self), before + after
        self._append(np.zeros((before, cut.shape[1]), cut.dtype), before)
        self.add(cut, 0, len(cut))
        self._append(np.zeros((after, cut.shape[1]), cut.dtype), after)
        if count:
            leading, clip, trailing = np.split(self.rows[first:], [before, before + len(cut)])
            loudness = np.clip(rng.uniform(-0.5, 1.5), 0, 1)
            self._pauses.append(
                {
                    "pause_rows": np.concatenate([leading, trailing]),
                    "pause_clip_rows": np.tile(clip, (count, 1)),
                    "pause_loudness": np.full((count, 1), loudness, np.float32),
                    "pause_draws": rng.standard_normal((count, self._inputs.spec.frame_width)).astype(np.float32),
                }
            )

    def build(self, augment: AugmentConfig, num_channels: int, rng: np.random.Generator, min_spans: int = 0) -> Arrays:
        """A batch of this one utterance, with its masks."""
        spec = self._inputs.spec
        own = {"speech_rows": self.rows, "frame_mask": augment.frame_mask(len(self), rng, min_spans)}
        if augment.mask_channel_prob:
            own["channel_mask"] = augment.channel_mask(num_channels, rng)
        if spec.takes_fbank:
            own |= augment.distortion(rng)
        own["input_lengths"] = np.array(spec.input_length(len(self)))
        return {name: array[None] for name, array in own.items()} | collate(self._pauses) | {"speech": self.table}

    def _append(self, chunk: np.ndarray, num_frames: int) -> None:
        if num_frames:
            self.rows = np.concatenate([self.rows, sum(map(len, self._chunks)) + np.arange(num_frames)])
            self._chunks.append(chunk)


def _with_edges(cut: np.ndarray, start: int, stop: int) -> np.ndarray:
    """All that the frames' windows reach: the cut's own samples, and past its ends their mirror image."""
    hop = cut.shape[1]
    samples, first, last = cut.reshape(-1), start * hop, stop * hop
    before = samples[first - EDGE_SAMPLES : first] if start else samples[:EDGE_SAMPLES][::-1]
    after = samples[last : last + EDGE_SAMPLES] if stop < len(cut) else samples[-EDGE_SAMPLES:][::-1]
    blank = np.zeros(hop - 2 * EDGE_SAMPLES, samples.dtype)
    return np.concatenate([before, samples[first:last], after, blank]).reshape(-1, hop)
