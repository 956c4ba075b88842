"""A Hugging Face recogniser as the teacher: Whisper, or a CTC model such as wav2vec 2.0."""

import math
import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from finetune.pseudolabelling.settings import PseudolabelSettings
from finetune.pseudolabelling.teacher import Heard, Teacher
from zipssl.asr.config import IcefallSettings
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.segmentation import MAX_WHOLE_S, pieces
from zipssl.asr.transcript import join_texts
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.data.waveforms import MIN_SPEECH_SAMPLES
from zipssl.devices import gpu_batch_s
from zipssl.errors import UserError
from zipssl.messages import say, warn
from zipssl.models.teachers import weights_checksum
from zipssl.train.hardware import cpu_has_bf16

if TYPE_CHECKING:
    from transformers import PreTrainedModel, ProcessorMixin

_REMEDY = "Give a checkpoint file, or the name or folder of a Whisper or CTC model, such as openai/whisper-small"
_CPU_BATCH_S = 240.0
_FEWEST_PARAMETERS_FOR_BF16 = 10**8  # A smaller model is quick enough on a CPU in fp32.
_MOST_TOKENS_PER_S, _SPARE_TOKENS = 30, 12  # A loop ends there. Some scripts take several tokens for a letter.
_PROMPT_TOKENS = 4
_NUMERAL = re.compile(r"[0-9%$£€]")


def open_huggingface(
    settings: PseudolabelSettings, device: torch.device, sample: Sequence[np.ndarray], writes_digits: bool
) -> Teacher:
    """`sample` is audio to find the language from. Without `writes_digits`, Whisper must spell its numbers out."""
    name = os.path.expanduser(settings.teacher)
    if (settings.search, settings.icefall) != (SearchSettings(), IcefallSettings()):
        raise UserError(f"{name} has its own search and tokens", "Leave out the flags of the search, such as --lm")
    try:
        import transformers
    except ImportError:
        cause = f"{name} is not a checkpoint file, and a Hugging Face teacher needs the transformers package"
        raise UserError(cause, "Check the path, or run `pip install 'zipssl[teacher]'`") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        is_whisper = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).model_type == "whisper"
        kind = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForCTC
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
        model, loading = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    except Exception as error:  # The hub client, each file format and each model raise types of their own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load {name} as a Hugging Face recogniser: {reason}", _REMEDY) from error
    missing = [key for key in loading["missing_keys"] if "masked_spec_embed" not in key]
    if missing or not hasattr(processor, "tokenizer"):
        raise UserError(f"{name} was not trained to recognise speech", _REMEDY)
    for key in set(loading["missing_keys"]):  # Unused, but random, which would change the checksum.
        model.get_parameter(key).data.zero_()
    if not is_whisper:
        return _CtcTeacher(settings, model, processor, device)
    teacher = _WhisperTeacher(settings, model, processor, device)
    teacher.set_rules(settings.language, sample, writes_digits)
    return teacher


class _HuggingFaceTeacher(ABC):
    def __init__(
        self, settings: PseudolabelSettings, model: "PreTrainedModel", processor: "ProcessorMixin", device: torch.device
    ) -> None:
        self.name, self._processor, self._device = settings.teacher, processor, device
        self.identity: dict[str, object] = {"teacher": weights_checksum(model)}
        takes_bf16 = model.num_parameters() >= _FEWEST_PARAMETERS_FOR_BF16 and cpu_has_bf16()
        self._dtype = torch.float16 if device.type == "cuda" else torch.bfloat16 if takes_bf16 else torch.float32
        self._model = model.to(device, self._dtype).eval()
        self._batch_s = settings.max_duration or (gpu_batch_s(device) if device.type == "cuda" else _CPU_BATCH_S)

    def transcribe(self, clips: Iterable[np.ndarray]) -> Iterator[Heard]:
        """Audio over 30 s is cut at pauses, and no piece hears the text of another."""
        parts: list[Heard] = []
        for batch in batches((piece for clip in clips for piece in pieces([clip], None)), self._batch_s):
            speech = [samples for _, samples in batch if len(samples) >= MIN_SPEECH_SAMPLES]
            with torch.inference_mode():
                heard = iter(list(self._hear(speech)) if speech else [])
            for (_, is_last), samples in batch:
                parts += [next(heard)] if len(samples) >= MIN_SPEECH_SAMPLES else []
                if is_last:
                    yield Heard(join_texts(each.text.strip() for each in parts), sum(each.log_prob for each in parts))
                    parts = []

    @abstractmethod
    def _hear(self, waveforms: Sequence[np.ndarray]) -> Iterator[Heard]: ...

    def _inputs(self, waveforms: Sequence[np.ndarray], **options: object) -> dict[str, Tensor]:
        extract = self._processor.feature_extractor
        inputs = extract(list(waveforms), sampling_rate=SAMPLE_RATE, return_tensors="pt", **options)
        return dict(inputs.to(self._device, self._dtype))


class _CtcTeacher(_HuggingFaceTeacher):
    def _hear(self, waveforms: Sequence[np.ndarray]) -> Iterator[Heard]:
        """A model that takes no attention mask would hear the padding, so it gets one cut at a time."""
        can_pad = getattr(self._processor.feature_extractor, "return_attention_mask", False)
        for batch in [waveforms] if can_pad else [[samples] for samples in waveforms]:
            yield from self._greedy(batch)

    def _greedy(self, waveforms: Sequence[np.ndarray]) -> Iterator[Heard]:
        log_probs, tokens = self._model(**self._inputs(waveforms, padding=True)).logits.float().log_softmax(2).max(2)
        tokenizer, longest = self._processor.tokenizer, max(map(len, waveforms))
        for samples, row, scores in zip(waveforms, tokens.cpu(), log_probs.cpu(), strict=True):
            row = row[: math.ceil(len(row) * len(samples) / longest)]
            text = tokenizer.decode(row.tolist()).replace(str(tokenizer.unk_token), "")
            yield Heard(text, float(scores[: len(row)][row != tokenizer.pad_token_id].sum()))


class _WhisperTeacher(_HuggingFaceTeacher):
    def set_rules(self, language: str | None, sample: Sequence[np.ndarray], writes_digits: bool) -> None:
        config, tokenizer = self._model.generation_config, self._processor.tokenizer
        language = language and re.split("[-_]", language)[0].lower()
        self._options: dict[str, object] = {}
        if getattr(config, "is_multilingual", False):
            language = language or self._detect_language(sample)
            if f"<|{language}|>" not in config.lang_to_id:
                raise UserError(f"{self.name} does not know the language {language!r}", "Give its code, such as tr")
            self._options = {"language": language, "task": "transcribe"}
        elif language not in (None, "en"):
            raise UserError(f"{self.name} knows only English", "Give a multilingual model")
        if not writes_digits:
            spellings = tokenizer.batch_decode([[token] for token in range(tokenizer.eos_token_id)])
            numerals = [token for token, spelling in enumerate(spellings) if _NUMERAL.search(spelling)]
            config.suppress_tokens = [*(config.suppress_tokens or []), *numerals]
        self.identity |= {"language": language, "digits": writes_digits}

    def _detect_language(self, sample: Sequence[np.ndarray]) -> str:
        names = {token: name.strip("<|>") for name, token in self._model.generation_config.lang_to_id.items()}
        with torch.inference_mode():
            found = (self._model.detect_language(self._inputs([clip])["input_features"]) for clip in sample)
            language, votes = Counter(names[int(token)] for token in found).most_common(1)[0]
        report = say if votes == len(sample) else warn
        report(f"the language is {language}, in {votes} of {len(sample)} sampled cuts; --language sets it")
        return language

    def _hear(self, waveforms: Sequence[np.ndarray]) -> Iterator[Heard]:
        size = max(1, int(self._batch_s / MAX_WHOLE_S))  # Whisper pads every input to 30 s.
        for first in range(0, len(waveforms), size):
            yield from self._generate(waveforms[first : first + size])

    def _generate(self, waveforms: Sequence[np.ndarray]) -> Iterator[Heard]:
        steps: list[tuple[Tensor, Tensor]] = []

        def record(_: Tensor, scores: Tensor) -> Tensor:
            """The greedy choice alone. `output_scores` would keep the whole vocabulary's at every step."""
            steps.append(scores.float().log_softmax(1).max(1))
            return scores

        most = _SPARE_TOKENS + _MOST_TOKENS_PER_S * max(map(len, waveforms)) // SAMPLE_RATE
        self._model.generate(
            **self._inputs(waveforms),
            **self._options,
            max_new_tokens=min(most, self._model.config.max_target_positions - _PROMPT_TOKENS),
            logits_processor=[record],
            num_beams=1,
            do_sample=False,
            return_timestamps=False,
            force_unique_generate_call=True,
        )
        tokenizer = self._processor.tokenizer
        for scores, tokens in zip(*(torch.stack(each, 1).tolist() for each in zip(*steps, strict=True)), strict=True):
            end = [*tokens, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
            yield Heard(tokenizer.decode(tokens[:end], skip_special_tokens=True), sum(scores[: end + 1]))
