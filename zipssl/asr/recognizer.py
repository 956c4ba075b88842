"""A fine-tuned model and a search, from audio of any length to text."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zipssl.asr.loading import SavedModel
from zipssl.asr.samples import mono_samples
from zipssl.asr.search import attention
from zipssl.asr.search.ctc import CtcSearch
from zipssl.asr.search.fusion import read_fusion
from zipssl.asr.search.guide import Guides
from zipssl.asr.search.hot_words import HotWords, Phrase, parse_phrases, read_phrases
from zipssl.asr.search.hypothesis import Hypothesis
from zipssl.asr.search.lm_fit import LmFit
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.search.state import FrameSearch, SearchState
from zipssl.asr.search.transducer import TransducerSearch
from zipssl.asr.segmentation import pieces
from zipssl.asr.streaming.audio import Piece
from zipssl.asr.streaming.segments import ENDPOINT_SILENCE_S, LONGEST_SEGMENT_S, Endpoints, Segment
from zipssl.asr.streaming.stream import Stream, StreamDecoder
from zipssl.asr.transcript import Transcript, Word, join_texts, timed_words
from zipssl.audio.io import resample, stream_audio
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.data.waveforms import MIN_SPEECH_SAMPLES, encoder_inputs
from zipssl.devices import gpu_batch_s, true_fp32
from zipssl.errors import UserError
from zipssl.models.chunking import UNLIMITED

Audio = str | os.PathLike[str] | np.ndarray | Tensor

DEFAULT_BATCH_S = 60.0
_MOST_TOKENS_PER_S = 40  # Faster than any speech, even spelled in bytes.


class Encoded(NamedTuple):
    """The encoder's output for a batch of waveforms. Only those in `rows` were long enough to have any."""

    size: int
    rows: list[int]
    frames: Tensor
    lengths: Tensor


class Recognizer:
    def __init__(
        self,
        saved: SavedModel,
        search: SearchSettings,
        device: str | torch.device | None = None,
        max_duration_s: float | None = None,
    ) -> None:
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.model, self.tokenizer = saved.model.to(self.device), saved.record.tokenizer
        self.head = search.choose_head(saved.model.heads.names)
        self.settings = search
        encoder, asked = self.model.encoder, (search.chunk_size, search.left_context_frames)
        self.is_chunked = asked != (None, None)
        self.chunking = encoder.choose_chunking(*asked) if self.is_chunked else encoder.chunking
        self._encoder = encoder.with_chunking(self.chunking)
        default_s = gpu_batch_s(self.device) if self.device.type == "cuda" else DEFAULT_BATCH_S
        self.max_duration_s = default_s if max_duration_s is None else max_duration_s
        self._frame_s = self.model.encoder.config.output_frame_s
        self._typical_duration_s = saved.record.typical_duration_s
        text_rule, scale, bonus = saved.record.normalisation, search.lm_scale, search.lm_bonus
        self._fusion = read_fusion(Path(search.lm), self.tokenizer, text_rule, scale, bonus) if search.lm else None
        self._lm_fit = LmFit(Path(search.lm), self._fusion) if search.lm and self._fusion else None
        self._has_references = False
        self._normalisation = text_rule
        self._phrases = read_phrases(Path(search.hotwords_file)) if search.hotwords_file else []
        self._guides = self._guides_for(self._phrases)

    def set_lm_weights(self, scale: float, bonus: float) -> None:
        self.settings = replace(self.settings, lm_scale=scale, lm_bonus=bonus)
        self._fusion = self._fusion and self._fusion.reweighted(scale, bonus)
        self._guides = self._guides_for(self._phrases)

    def frame_search(self, greedy: bool = False) -> FrameSearch:
        """The search of the CTC or the transducer head, which takes frames in chunks."""
        search = self.settings
        beam_size = None if greedy or search.decoding_method == "greedy_search" else search.beam_size
        if self.head == "ctc":
            return CtcSearch(self.model.ctc, search.blank_penalty, beam_size)
        unknown_id = self.tokenizer.unknown_id
        return TransducerSearch(self.model.transducer, unknown_id, search.blank_penalty, beam_size, not search.lm)

    def guides(self, hotwords: Iterable[str] | None = None) -> Guides:
        """The language model and the hot words: those of the file, and these."""
        if not (phrases := parse_phrases(() if hotwords is None else hotwords)):
            return self._guides
        self.settings.require_beam("A hot word")
        return self._guides_for(self._phrases + phrases)

    def _guides_for(self, phrases: list[Phrase]) -> Guides:
        score = self.settings.hotwords_score
        return Guides(self._fusion, HotWords(phrases, self.tokenizer, self._normalisation, score) if phrases else None)

    def check_lm(self, references: Iterable[str], source: Path) -> None:
        """Check the language model's vocabulary against the references, which replaces the check on hypotheses."""
        self._has_references = True
        if self._lm_fit:
            self._lm_fit.check_references(references, source)

    def transcribe(self, audio: Audio, sample_rate: int = SAMPLE_RATE, *, hotwords: Iterable[str] | None = None) -> str:
        """The text of a file, or of samples at `sample_rate`. A beam search favours the phrases in `hotwords`."""
        return self.recognize(audio, sample_rate, hotwords=hotwords).text

    def recognize(
        self, audio: Audio, sample_rate: int = SAMPLE_RATE, *, hotwords: Iterable[str] | None = None
    ) -> Transcript:
        """The text and its word times. A file is read a block at a time, so its length does not matter."""
        blocks = (
            stream_audio(Path(audio))
            if isinstance(audio, str | os.PathLike)
            else [resample(mono_samples(audio, sample_rate), sample_rate, SAMPLE_RATE)]
        )
        return next(self.recognize_all([blocks], hotwords=hotwords))

    def recognize_all(
        self, recordings: Iterable[Iterable[np.ndarray]], *, hotwords: Iterable[str] | None = None
    ) -> Iterator[Transcript]:
        """A transcript for each recording, which comes as consecutive 16 kHz blocks. Recordings share batches."""
        every_piece = (piece for blocks in recordings for piece in self.pieces(blocks))
        guides = self.guides(hotwords)
        texts: list[str] = []
        words: list[Word] = []
        for batch in batches(every_piece, self.max_duration_s):
            found = self.search([samples for _, samples in batch], guides)
            for ((start, is_last), samples), best in zip(batch, found, strict=True):
                texts.append(self.tokenizer.decode(best.tokens))
                start_s, end_s = start / SAMPLE_RATE, (start + len(samples)) / SAMPLE_RATE
                words += timed_words(best, self.tokenizer, self._frame_s, start_s, end_s, self._fusion)
                if is_last:
                    yield Transcript(join_texts(texts), tuple(words), end_s)
                    texts, words = [], []

    def stream(
        self,
        sample_rate: int = SAMPLE_RATE,
        *,
        hotwords: Iterable[str] | None = None,
        endpoint_silence_s: float | None = ENDPOINT_SILENCE_S,
        longest_segment_s: float | None = LONGEST_SEGMENT_S,
    ) -> Stream:
        """A stream that takes audio as it arrives. The model must be causal. None turns an endpoint rule off."""
        endpoints = Endpoints(endpoint_silence_s, longest_segment_s)
        return Stream(self._stream_decoder, sample_rate, self.guides(hotwords), endpoints, self._fusion)

    def accept(self, pieces: Mapping[Stream, Piece | None]) -> dict[Stream, list[Segment]]:
        """`Stream.accept` for many streams, in one batch. None finishes a stream."""
        return self._stream_decoder.accept(pieces)

    @property
    def can_stream(self) -> bool:
        """Whether a stream would decode as `search` does."""
        return self.chunking is not None and UNLIMITED not in self.chunking and not self._needs_whole_utterance

    @property
    def _needs_whole_utterance(self) -> bool:
        return self.head == "attention" or self.settings.decoding_method == "attention_rescoring"

    @cached_property
    def _stream_decoder(self) -> StreamDecoder:
        chunking = self._encoder.choose_chunking(self.settings.chunk_size, self.settings.left_context_frames)
        if self._needs_whole_utterance:
            raise UserError("The attention decoder cannot stream.", "Search the CTC or the transducer head alone.")
        return StreamDecoder(self._encoder, chunking, self.frame_search(), self.tokenizer)

    def pieces(self, blocks: Iterable[np.ndarray]) -> Iterator[tuple[tuple[int, bool], np.ndarray]]:
        return pieces(blocks, self._typical_duration_s, self.tokenizer.has_word_tokens)

    def search(self, waveforms: Sequence[np.ndarray], guides: Guides | None = None) -> list[Hypothesis]:
        """The best hypothesis for each 16 kHz waveform of one batch."""
        return self.search_encoded(self.encode(waveforms), guides)

    @torch.inference_mode()
    def encode(self, waveforms: Sequence[np.ndarray]) -> Encoded:
        rows = [row for row, samples in enumerate(waveforms) if len(samples) >= MIN_SPEECH_SAMPLES]
        if not rows:
            return Encoded(len(waveforms), rows, torch.empty(0), torch.empty(0))
        spec = self.model.encoder.config.input_spec
        with true_fp32(self.device):  # with TF32, a text would depend on its batch and differ from an export's
            encoded = self._encoder(*encoder_inputs([waveforms[row] for row in rows], spec, self.device))
        return Encoded(len(waveforms), rows, encoded.frames, encoded.lengths)

    @torch.inference_mode()
    def search_encoded(self, batch: Encoded, guides: Guides | None = None) -> list[Hypothesis]:
        with true_fp32(self.device):
            best = self.search_frames(batch.frames, batch.lengths, guides or self._guides) if batch.rows else []
        found = dict(zip(batch.rows, best, strict=True))
        return [found.get(row, Hypothesis()) for row in range(batch.size)]

    def search_frames(self, frames: Tensor, lengths: Tensor, guides: Guides) -> list[Hypothesis]:
        """The best hypothesis for each row of the encoder's output."""
        model, search = self.model, self.settings
        if self.head == "attention":
            most = [round(_MOST_TOKENS_PER_S * self._frame_s * length) for length in lengths.tolist()]
            return attention.greedy_batch(model.attention, frames, lengths, most)
        states = self.frame_search().search(frames, lengths, guides)
        if self._lm_fit and not self._has_references:
            heard = self.frame_search(greedy=True).search(frames, lengths)
            self._lm_fit.check_hypotheses(self._texts(heard), self._texts(states))
        if search.decoding_method == "attention_rescoring":
            return [
                attention.rescore(model.attention, row[:length], list(state.ranked()), search.attention_scale)
                for row, length, state in zip(frames, lengths.tolist(), states, strict=True)
            ]
        return [state.best(final=True) for state in states]

    def _texts(self, states: list[SearchState]) -> list[str]:
        return [self.tokenizer.decode(state.best(final=True).tokens) for state in states]
