"""Streams of audio, and the steps that decode any number of them in one batch."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from zipssl.asr.search.fusion import Fusion
from zipssl.asr.search.guide import Guides
from zipssl.asr.search.state import FrameSearch
from zipssl.asr.streaming.audio import Piece, PieceReader, Windows
from zipssl.asr.streaming.segments import Endpoints, Segment, Segmenter
from zipssl.asr.tokens import Tokenizer
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.waveforms import MIN_SPEECH_SAMPLES
from zipssl.devices import true_fp32, upload
from zipssl.errors import UserError
from zipssl.models.chunking import Chunking
from zipssl.models.encoder import Encoder


class Stream:
    """One speaker's audio as it arrives. Its results do not depend on how that is split, or on other streams."""

    def __init__(
        self, decoder: "StreamDecoder", sample_rate: int, guides: Guides, endpoints: Endpoints, lm: Fusion | None
    ) -> None:
        self._decoder, steps = decoder, decoder.steps
        self._reader = PieceReader(sample_rate)
        self._windows = Windows(decoder.config.input_spec, steps.window, steps.shift)
        self._caches = steps.initial_state(1)
        self._search = decoder.search.start(guides)
        self._segmenter = Segmenter(self._search, decoder.tokenizer, decoder.config.output_frame_s, endpoints, lm)

    def accept(self, audio: Piece, sample_rate: int | None = None) -> list[Segment]:
        """The new results, oldest first. `audio` is an array or 16-bit bytes, by default at the rate of the last."""
        self._add(audio, sample_rate)
        return self._decoder.decode([self])[self]

    def finish(self) -> list[Segment]:
        """End the audio, and return the remaining results. The last is final."""
        return self._decoder.accept({self: None})[self]

    def _add(self, audio: Piece | None, sample_rate: int | None = None) -> None:
        if audio is None:
            self._windows.add(self._reader.flush())
            self._windows.has_ended = True
        else:
            self._check_open()
            self._windows.add(self._reader.read(audio, sample_rate))

    def _check_open(self) -> None:
        if self._windows.has_ended:
            raise UserError("This stream has been finished.", "Start another with recognizer.stream().")

    @property
    def _is_ready(self) -> bool:
        return self._windows.is_ready and self._windows.num_samples >= MIN_SPEECH_SAMPLES


class StreamDecoder:
    """What the streams of one recogniser share. It has no state of its own, so threads may share it too."""

    def __init__(self, encoder: Encoder, chunking: Chunking, search: FrameSearch, tokenizer: Tokenizer) -> None:
        self.steps, self.config, self._like = encoder.in_steps(chunking), encoder.config, encoder.mask_emb
        self.search, self.tokenizer = search, tokenizer

    def accept(self, pieces: Mapping[Stream, Piece | None]) -> dict[Stream, list[Segment]]:
        """Give each stream its next piece, or None to finish it. If one piece is refused, no stream changes."""
        if any(stream._decoder is not self for stream in pieces):
            raise UserError("A stream belongs to another recogniser.", "Give each the streams that it started.")
        for stream, piece in pieces.items():
            if piece is not None:
                stream._check_open()
                stream._reader.check(piece)
        for stream, piece in pieces.items():
            stream._add(piece)
        return self.decode(list(pieces))

    def decode(self, streams: Sequence[Stream]) -> dict[Stream, list[Segment]]:
        results: dict[Stream, list[Segment]] = {stream: [] for stream in streams}
        while ready := [stream for stream in streams if stream._is_ready]:
            self._step(ready)
            for stream in ready:
                results[stream] += stream._segmenter.after_step(stream._windows.num_read / SAMPLE_RATE)
        for stream in streams:
            if stream._windows.has_ended:
                results[stream] += stream._segmenter.end(stream._windows.num_samples / SAMPLE_RATE)
        return results

    @torch.inference_mode()
    def _step(self, streams: list[Stream]) -> None:
        windows, device = [stream._windows.pop() for stream in streams], self._like.device
        inputs = np.zeros((len(windows), self.steps.window, *windows[0].shape[1:]), np.float32)
        for row, window in zip(inputs, windows, strict=True):
            row[: len(window)] = window
        lengths = torch.tensor([len(window) for window in windows])
        with true_fp32(device):
            caches = [torch.cat(rows) for rows in zip(*(stream._caches for stream in streams), strict=True)]
            frames, caches = self.steps(upload(torch.from_numpy(inputs), device), upload(lengths, device), caches)
            frame_lengths = self.config.output_lengths(lengths).clamp(max=frames.shape[1])
            self.search.advance([stream._search for stream in streams], frames, frame_lengths)
        for stream, own in zip(streams, zip(*map(_own_rows, caches), strict=True), strict=True):
            stream._caches = list(own)


def _own_rows(batch: Tensor) -> Sequence[Tensor]:
    """Copies, or a stream that falls idle would keep the whole batch's memory alive."""
    return [batch] if len(batch) == 1 else [row.clone() for row in batch.split(1)]
