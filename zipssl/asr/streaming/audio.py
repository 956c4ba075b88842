"""From pieces of audio of any size and rate to the windows that an encoder's steps read."""

import numpy as np
import soxr
from torch import Tensor

from zipssl.asr.samples import mono_samples
from zipssl.audio.fbank import EDGE_SAMPLES, fbank
from zipssl.audio.input_spec import InputSpec
from zipssl.audio.rates import FBANK_HOP_SAMPLES, SAMPLE_RATE

Piece = np.ndarray | Tensor | bytes | bytearray | memoryview

_MOST_CHANNELS = 8
_NO_SAMPLES = np.zeros(0, np.float32)


class PieceReader:
    """Turns consecutive pieces into 16 kHz mono samples, which do not depend on where the pieces were cut."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._resampler: soxr.ResampleStream | None = None
        self._odd_byte = b""
        self._channel_axis = 1

    def read(self, piece: Piece, sample_rate: int | None = None) -> np.ndarray:
        """Bytes are 16-bit little-endian mono. A piece that is refused changes nothing."""
        sample_rate = self._sample_rate if sample_rate is None else sample_rate
        samples, odd_byte, channel_axis = self._parse(piece, sample_rate)
        earlier = self.flush() if sample_rate != self._sample_rate else _NO_SAMPLES
        self._sample_rate, self._odd_byte, self._channel_axis = sample_rate, odd_byte, channel_axis
        if sample_rate != SAMPLE_RATE:
            self._resampler = self._resampler or soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)
            samples = self._resampler.resample_chunk(np.ascontiguousarray(samples))
        return np.concatenate([earlier, samples])  # a copy, since a caller may reuse its buffer

    def check(self, piece: Piece) -> None:
        """Raise what `read` would."""
        self._parse(piece, self._sample_rate)

    def _parse(self, piece: Piece, sample_rate: int) -> tuple[np.ndarray, bytes, int]:
        """The samples, any byte left over, and the axis of the channels."""
        odd_byte, channel_axis = b"", self._channel_axis
        if isinstance(piece, memoryview) and piece.itemsize > 1:  # of an array, whose type it knows
            piece = np.asarray(piece)
        if isinstance(piece, bytes | bytearray | memoryview):
            data = self._odd_byte + bytes(piece)
            piece, odd_byte = np.frombuffer(data, "<i2", len(data) // 2), data[len(data) // 2 * 2 :]
        elif len(shape := np.shape(piece)) == 2 and max(shape) > _MOST_CHANNELS:
            channel_axis = int(np.argmin(shape))  # A piece too short to tell by is laid out as the one before.
        return mono_samples(piece, sample_rate, channel_axis), odd_byte, channel_axis

    def flush(self) -> np.ndarray:
        """What the resampler still holds."""
        resampler, self._resampler = self._resampler, None
        return resampler.resample_chunk(_NO_SAMPLES, last=True) if resampler else _NO_SAMPLES


class Windows:
    """Cuts a stream's samples into the encoder's inputs, and keeps only the samples that later steps need."""

    def __init__(self, spec: InputSpec, window: int, shift: int) -> None:
        """`window` and `shift` count filterbank frames or samples."""
        self._spec, self._window = spec, window
        self._hop, self._edge = (FBANK_HOP_SAMPLES, EDGE_SAMPLES) if spec.takes_fbank else (1, 0)
        self._shift_samples = shift * self._hop
        self._pieces = [_NO_SAMPLES]
        self._kept_from = self._next_start = 0  # in samples, like all positions here
        self.num_samples = self.num_read = 0
        self.has_ended = False

    def add(self, samples: np.ndarray) -> None:
        if len(samples):
            self._pieces.append(samples)
            self.num_samples += len(samples)

    @property
    def is_ready(self) -> bool:
        if self.has_ended:
            return self._spec.frames_of_samples(max(self.num_samples - self._next_start, 0)) > 0
        return self.num_samples >= self._next_end

    def pop(self) -> np.ndarray:
        """The next step's inputs, which fall short of a window only at the end. They equal the whole recording's."""
        kept = self._pieces[0] if len(self._pieces) == 1 else np.concatenate(self._pieces)
        self.num_read = min(self._next_end, self.num_samples)
        inputs = kept[: self.num_read - self._kept_from]
        if self._spec.takes_fbank:
            inputs = fbank(inputs)[(self._next_start - self._kept_from) // self._hop :][: self._window]
        self._next_start += self._shift_samples
        # A frame's window reaches into the hop before it, and the last frames mirror up to one more.
        keep_from = max(self._next_start - 2 * self._hop, 0) if self._edge else self._next_start
        self._pieces, self._kept_from = [kept[keep_from - self._kept_from :]], keep_from
        return inputs

    @property
    def _next_end(self) -> int:
        return self._next_start + self._window * self._hop + self._edge
