"""What transcribes the cuts, and one of our recognisers in that part."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

from finetune.pseudolabelling.settings import PseudolabelSettings
from zipssl.asr.loading import load_model
from zipssl.asr.recognizer import Recognizer
from zipssl.asr.transcript import Word
from zipssl.errors import UserError

_LOWEST_CONFIDENCE = 1e-300


class Heard(NamedTuple):
    text: str
    log_prob: float  # summed over its tokens


class Teacher(Protocol):
    name: str
    identity: dict[str, object]  # all that its text depends on

    def transcribe(self, clips: Iterable[np.ndarray]) -> Iterator[Heard]: ...


class CheckpointTeacher:
    def __init__(self, settings: PseudolabelSettings, device: torch.device, transcripts: list[str]) -> None:
        saved = load_model(Path(settings.teacher).expanduser(), 1, settings.icefall)
        self._recognizer = Recognizer(saved, settings.search, device, settings.max_duration)
        if self._recognizer.head == "attention":
            raise UserError("The attention head gives no confidences to filter by.", "Use the CTC or transducer head.")
        if transcripts:  # A check on what a weak teacher hears would blame the language model for its misspellings.
            self._recognizer.check_lm(map(saved.record.normalisation, transcripts), settings.manifest_dir)
        self.name = saved.name
        search = {name: _content(value) for name, value in asdict(settings.search).items()}
        self.identity: dict[str, object] = {"teacher": saved.weights_checksum, **search}

    def transcribe(self, clips: Iterable[np.ndarray]) -> Iterator[Heard]:
        for each in self._recognizer.recognize_all([clip] for clip in clips):
            yield Heard(each.text, sum(map(self._log_prob, each.words)))

    def _log_prob(self, word: Word) -> float:
        """With a language model, a word's confidence is for each of its characters."""
        count = len(word.word) if self._recognizer.settings.lm else 1
        return count * math.log(max(word.confidence, _LOWEST_CONFIDENCE))


def _content(value: object) -> object:
    """A file is known by its checksum, since it may move."""
    if not isinstance(value, Path):
        return value
    with open(value, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
