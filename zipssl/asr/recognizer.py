"""A fine-tuned model and a search, from audio of any length to text."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zipssl.asr.loading import SavedModel
from zipssl.asr.search import attention, ctc
from zipssl.asr.search.fusion import read_fusion
from zipssl.asr.search.hypothesis import Hypothesis
from zipssl.asr.search.lm_fit import LmFit
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.search.transducer import TransducerSearch
from zipssl.asr.segmentation import pieces
from zipssl.asr.tokens import BLANK_ID
from zipssl.asr.transcript import Transcript, Word, join_texts, timed_words
from zipssl.audio.io import resample, stream_audio
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.data.waveforms import MIN_SPEECH_SAMPLES, encoder_inputs
from zipssl.devices import gpu_batch_s, true_fp32
from zipssl.errors import AudioError

Audio = str | os.PathLike[str] | np.ndarray | Tensor

DEFAULT_BATCH_S = 60.0
_MOST_TOKENS_PER_S = 40  # Faster than any speech, even spelled in bytes.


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
        self._search = search
        default_s = gpu_batch_s(self.device) if self.device.type == "cuda" else DEFAULT_BATCH_S
        self.max_duration_s = default_s if max_duration_s is None else max_duration_s
        self._frame_s = self.model.encoder.config.output_frame_s
        self._typical_duration_s = saved.record.typical_duration_s
        text_rule, scale, bonus = saved.record.normalisation, search.lm_scale, search.lm_bonus
        self._fusion = read_fusion(Path(search.lm), self.tokenizer, text_rule, scale, bonus) if search.lm else None
        self._lm_fit = LmFit(Path(search.lm), self._fusion) if search.lm and self._fusion else None
        self._has_references = False

    def check_lm(self, references: Iterable[str], source: Path) -> None:
        """Check the language model's vocabulary against the references, which replaces the check on hypotheses."""
        self._has_references = True
        if self._lm_fit:
            self._lm_fit.check_references(references, source)

    def transcribe(self, audio: Audio, sample_rate: int = SAMPLE_RATE) -> str:
        """The text of a file, or of samples at `sample_rate`."""
        return self.recognize(audio, sample_rate).text

    def recognize(self, audio: Audio, sample_rate: int = SAMPLE_RATE) -> Transcript:
        """The text and its word times. A file is read a block at a time, so its length does not matter."""
        blocks = stream_audio(Path(audio)) if isinstance(audio, str | os.PathLike) else [_mono(audio, sample_rate)]
        return next(self.recognize_all([blocks]))

    def recognize_all(self, recordings: Iterable[Iterable[np.ndarray]]) -> Iterator[Transcript]:
        """A transcript for each recording, which comes as consecutive 16 kHz blocks. Recordings share batches."""
        typical_s, has_words = self._typical_duration_s, self.tokenizer.has_word_tokens
        every_piece = (piece for blocks in recordings for piece in pieces(blocks, typical_s, has_words))
        texts: list[str] = []
        words: list[Word] = []
        for batch in batches(every_piece, self.max_duration_s):
            for ((start, is_last), samples), best in zip(batch, self.search([each for _, each in batch]), strict=True):
                texts.append(self.tokenizer.decode(best.tokens))
                start_s, end_s = start / SAMPLE_RATE, (start + len(samples)) / SAMPLE_RATE
                words += timed_words(best, self.tokenizer, self._frame_s, start_s, end_s)
                if is_last:
                    yield Transcript(join_texts(texts), tuple(words), end_s)
                    texts, words = [], []

    @torch.inference_mode()
    def search(self, waveforms: Sequence[np.ndarray]) -> list[Hypothesis]:
        """The best hypothesis for each 16 kHz waveform of one batch."""
        rows = [row for row, samples in enumerate(waveforms) if len(samples) >= MIN_SPEECH_SAMPLES]
        if not rows:
            return [Hypothesis()] * len(waveforms)
        spec = self.model.encoder.config.input_spec
        with true_fp32(self.device):  # with TF32, a text would depend on its batch and differ from an export's
            encoded = self.model.encoder(*encoder_inputs([waveforms[row] for row in rows], spec, self.device))
            found = dict(zip(rows, self._search_frames(encoded.frames, encoded.lengths), strict=True))
        return [found.get(row, Hypothesis()) for row in range(len(waveforms))]

    def _search_frames(self, frames: Tensor, lengths: Tensor) -> list[Hypothesis]:
        model, search = self.model, self._search
        is_greedy = search.decoding_method == "greedy_search"
        rows = [row[:length] for row, length in zip(frames, lengths.tolist(), strict=True)]
        if self.head == "attention":
            per_frame = _MOST_TOKENS_PER_S * self._frame_s
            return attention.greedy_batch(model.attention, frames, lengths, [round(per_frame * len(r)) for r in rows])
        if self.head == "transducer":
            transducer = TransducerSearch(model.transducer, self.tokenizer.unknown_id, search.blank_penalty)
            if is_greedy:
                return transducer.greedy(frames, lengths)
            beams = transducer.modified_beam(frames, lengths, search.beam_size)
        elif is_greedy:
            return [ctc.greedy_search(scores) for scores in self._ctc_scores(rows)]
        else:
            beams = self._ctc_beams(self._ctc_scores(rows))
        if search.decoding_method == "attention_rescoring":
            pairs = zip(rows, beams, strict=True)
            return [attention.rescore(model.attention, row, beam, search.attention_scale) for row, beam in pairs]
        return [beam[0] for beam in beams]

    def _ctc_beams(self, scores: list[np.ndarray]) -> list[list[Hypothesis]]:
        beams = [ctc.prefix_beam_search(each, self._search.beam_size, self._fusion) for each in scores]
        if self._lm_fit and not self._has_references:
            heard = (self.tokenizer.decode(ctc.greedy_search(each).tokens) for each in scores)
            self._lm_fit.check_hypotheses(heard, (self.tokenizer.decode(beam[0].tokens) for beam in beams))
        return beams

    def _ctc_scores(self, rows: list[Tensor]) -> list[np.ndarray]:
        """Each row's log-probabilities, copied from the device in one transfer."""
        scores = self.model.ctc(torch.cat(rows)).cpu().numpy()
        scores[:, BLANK_ID] -= self._search.blank_penalty
        return np.split(scores, np.cumsum([len(row) for row in rows[:-1]], dtype=np.intp))


def _mono(audio: np.ndarray | Tensor, sample_rate: int) -> np.ndarray:
    """16 kHz floats from floats or PCM integers, with any channels on the shorter axis."""
    if isinstance(audio, Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)  # NumPy has no bf16.
    samples = np.asarray(audio)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -float(np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or sample_rate <= 0:
        raise AudioError(
            f"An array of {samples.dtype} with shape {samples.shape} at {sample_rate} Hz is not one recording.",
            "Give floats in [-1, 1], int16 or int32, with one axis for time and at most one for channels.",
        )
    if not np.isfinite(samples).all():
        raise AudioError("The array holds samples that are NaN or infinite.", "Give finite samples.")
    if samples.ndim == 2:
        samples = samples.mean(axis=int(np.argmin(samples.shape))) if samples.size else samples.ravel()
    return resample(samples, sample_rate, SAMPLE_RATE)
