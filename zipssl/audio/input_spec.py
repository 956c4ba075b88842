"""What a front end reads, and how its frames line up with the audio."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from zipssl.audio.rates import FBANK_HOP_SAMPLES, NUM_MEL_BINS, SAMPLE_RATE

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Count = TypeVar("Count", int, "NDArray[np.int64]", "Tensor")


@dataclass(frozen=True)
class InputSpec:
    takes_fbank: bool  # else samples
    hop_samples: int  # between frames; for filterbanks, a multiple of their hop
    window_samples: int  # the audio that one frame depends on
    extra_fbank_frames: int = 0  # what unpadded convolutions use up, at both ends together

    @property
    def rate_hz(self) -> float:
        return SAMPLE_RATE / self.hop_samples

    @property
    def fbank_per_frame(self) -> int:
        return self.hop_samples // FBANK_HOP_SAMPLES

    @property
    def leading_fbank_frames(self) -> int:
        """Those of the extra frames that come before the first frame's own."""
        return self.extra_fbank_frames // 2

    @property
    def frame_width(self) -> int:
        """Input values for each frame."""
        return self.fbank_per_frame * NUM_MEL_BINS if self.takes_fbank else self.hop_samples

    def input_length(self, num_frames: int) -> int:
        """Filterbank frames or samples that give so many frames."""
        if self.takes_fbank:
            return num_frames * self.fbank_per_frame + self.extra_fbank_frames
        return (num_frames - 1) * self.hop_samples + self.window_samples

    def frames_of_input(self, length: Count) -> Count:
        """The inverse of `input_length`."""
        if extra := self.extra_fbank_frames:
            return (length - extra) // self.fbank_per_frame * (length >= extra)
        if self.takes_fbank:
            return length // self.fbank_per_frame
        return (length + (self.hop_samples - self.window_samples)) // self.hop_samples * (length >= self.window_samples)

    def frames_of_samples(self, num_samples: Count) -> Count:
        if self.takes_fbank:
            return self.frames_of_input((num_samples + FBANK_HOP_SAMPLES // 2) // FBANK_HOP_SAMPLES)
        return self.frames_of_input(num_samples)
