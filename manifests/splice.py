"""One utterance as a loader makes it: excerpts of cuts, and the draws that the device will augment them with."""

import numpy as np

from manifests.inputs import Frames, Inputs
from zipcore.collation import Arrays, collate, of_one_type
from zipcore.features import EDGE_SAMPLES
from zipcore.masking import Corruption
from zipcore.rates import FRAME_HOP_SAMPLES, NUM_MEL_BINS
from zipcore.zipformer.config import FBANK_FRAMES_PER_FRAME, WAVEFORM_WINDOW_SAMPLES


class Splice:
    """Builds a table and its index, which `zipcore.collation` describes."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._chunks: list[Frames] = []
        self._pauses: list[Arrays] = []
        self.rows = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def table(self) -> Frames:
        return self._chunks[0] if len(self._chunks) == 1 else np.concatenate(of_one_type(self._chunks))

    @property
    def is_silent(self) -> bool:
        """A filterbank never is: its energies have a floor."""
        return not (self._inputs.is_fbank or any(chunk.any() for chunk in self._chunks))

    def add(self, cut: Frames, start: int, stop: int) -> None:
        """Append those of the cut's frames that lie in the range."""
        start, stop = max(start, 0), min(stop, len(cut))
        if start < stop:
            self._append(_with_edges(cut, start, stop) if self._inputs.ships_samples else cut[start:stop], stop - start)

    def add_between_pauses(self, cut: Frames, before: int, after: int, rng: np.random.Generator) -> None:
        """Append the whole cut, with so many frames of silence on either side."""
        first, count = len(self), before + after
        self._append(np.zeros((before, cut.shape[1]), cut.dtype), before)
        self.add(cut, 0, len(cut))
        self._append(np.zeros((after, cut.shape[1]), cut.dtype), after)
        if count:
            leading, clip, trailing = np.split(self.rows[first:], [before, before + len(cut)])
            loudness = np.clip(rng.uniform(-0.5, 1.5), 0, 1)
            width = FBANK_FRAMES_PER_FRAME * NUM_MEL_BINS if self._inputs.is_fbank else FRAME_HOP_SAMPLES
            self._pauses.append(
                {
                    "pause_rows": np.concatenate([leading, trailing]),
                    "pause_clip_rows": np.tile(clip, (count, 1)),
                    "pause_loudness": np.full((count, 1), loudness, np.float32),
                    "pause_draws": rng.standard_normal((count, width)).astype(np.float32),
                }
            )

    def corrupt(self, corruption: Corruption, rng: np.random.Generator, min_spans: int = 0) -> Arrays:
        """A batch of this one utterance, with its masks."""
        count = len(self)
        own = {"speech_rows": self.rows, "frame_mask": corruption.frame_mask(count, rng, min_spans)}
        if corruption.mask_channel_prob:
            own["channel_mask"] = corruption.channel_mask(self._inputs.config.encoder_dim[0], rng)
        if self._inputs.is_fbank:
            own |= corruption.distortion(rng)
            length = count * FBANK_FRAMES_PER_FRAME
        else:
            length = (count - 1) * FRAME_HOP_SAMPLES + WAVEFORM_WINDOW_SAMPLES
        arrays = {name: array[None] for name, array in own.items()}
        return arrays | collate(self._pauses) | {"speech": self.table, "input_lengths": np.array([length])}

    def _append(self, chunk: Frames, num_frames: int) -> None:
        if num_frames:
            self.rows = np.concatenate([self.rows, sum(map(len, self._chunks)) + np.arange(num_frames)])
            self._chunks.append(chunk)


def _with_edges(cut: Frames, start: int, stop: int) -> Frames:
    """All that the frames' windows reach: the cut's own samples, and past its ends their mirror image."""
    samples, first, last = cut.reshape(-1), start * FRAME_HOP_SAMPLES, stop * FRAME_HOP_SAMPLES
    before = samples[first - EDGE_SAMPLES : first] if start else samples[:EDGE_SAMPLES][::-1]
    after = samples[last : last + EDGE_SAMPLES] if stop < len(cut) else samples[-EDGE_SAMPLES:][::-1]
    blank = np.zeros(FRAME_HOP_SAMPLES - 2 * EDGE_SAMPLES, samples.dtype)
    return np.concatenate([before, samples[first:last], after, blank]).reshape(-1, FRAME_HOP_SAMPLES)
