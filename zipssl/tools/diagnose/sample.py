"""Utterances to run a model on: its own training data if that can be found, and otherwise a stand-in."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zipssl.asr.model import AsrModel
from zipssl.audio.fbank import fbank
from zipssl.audio.io import read_audio
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.config import unflatten
from zipssl.data.corpus import Corpus
from zipssl.data.masking import span_mask
from zipssl.data.sampler import SampledItems
from zipssl.errors import AudioError, UserError
from zipssl.models.encoder import EncoderModel
from zipssl.tools.data_dirs import find_label_dir, find_manifest_dir
from zipssl.tools.diagnose.subject import Subject
from zipssl.tools.stages import find_training_command
from zipssl.train.task import LoopTask, StepContext

Utterance = dict[str, Tensor]  # a batch of one, so that no padding enters the statistics
_DEMO_CORPUS = Path(__file__).parents[1] / "demo_corpus"
_SPARE_DRAWS = 20  # for cuts that cannot be read
_STAND_IN_SAMPLES = 8 * SAMPLE_RATE
_FRAMES_PER_TOKEN = 5
# Write no cache, and need no file but the cuts and labels: the checkpoint has the tokens and the weights.
_OWN_FLAGS = {"on_the_fly_feats": True, "enable_musan": False, "max_dropped_share": 1.0, "transducer_backend": "torch"}
_OWN_FLAGS |= dict.fromkeys(["init", "model", "bpe_model", "lang_dir", "noise_cuts"])


@dataclass(frozen=True)
class Sample:
    utterances: list[Utterance]
    seconds: float
    source: str
    task: LoopTask | None = None  # None if the targets are random
    why_stand_in: str | None = None

    def losses(self, model: EncoderModel, utterance: Utterance) -> Mapping[str, Tensor]:
        if self.task:
            return self.task.losses(model, utterance, StepContext())
        if not isinstance(model, AsrModel):
            return dict(model(utterance, None))
        frames, lengths, _ = model.encoder(
            utterance["inputs"], utterance["input_lengths"], frame_mask=utterance["frame_mask"]
        )
        tokens = utterance["tokens"], utterance["token_lengths"]
        return model.losses(frames, lengths, *tokens, warmup=1.0, regularisation=None) | {"frames": lengths.sum()}


def draw_sample(subject: Subject, duration_s: float, manifest_dir: Path | None, label_dir: Path | None) -> Sample:
    """A folder that the user names must serve; one that the checkpoint names may have gone."""
    flags = subject.header.settings if subject.header else {}
    cuts_dir = manifest_dir or find_manifest_dir(subject.exp_dir, flags)
    if manifest_dir:
        Corpus.of_split(manifest_dir, "train")
    try:
        task = _rebuild_task(subject, cuts_dir, label_dir or find_label_dir(subject.exp_dir, flags, cuts_dir))
        return Sample(*_take(_task_utterances(task, duration_s), duration_s), f"the train cuts in {cuts_dir}", task)
    except UserError as error:
        if label_dir and subject.stage == "pretrain":
            raise
        why = error.cause.rstrip(".")
    except OSError as error:
        why = str(error)
    try:
        corpus = Corpus.of_split(cuts_dir, "train")
        clips = _stand_ins(subject, corpus.load_audio, _drawn(len(corpus), duration_s))
        return Sample(*_take(clips, duration_s), f"the audio in {cuts_dir}, with random targets", None, why)
    except (UserError, OSError):
        paths = sorted(_DEMO_CORPUS.glob("*.opus"))
        clips = _stand_ins(subject, lambda index: read_audio(paths[index]), _drawn(len(paths), duration_s))
        return Sample(*_take(clips, duration_s), "the demo's synthetic speech, with random targets", None, why)


def _rebuild_task(subject: Subject, manifest_dir: Path, label_dir: Path) -> LoopTask:
    header = subject.header
    if not header or not header.settings:
        raise UserError("the checkpoint does not say what it was trained on", "Leave out --label-dir")
    flags: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in header.settings.items()
    }
    flags |= dataclasses.asdict(subject.config) | _OWN_FLAGS | {"manifest_dir": manifest_dir, "label_dir": label_dir}
    if subject.stage == "finetune":
        text: Any = header.task["normalisation"]
        flags |= {"text_case": text["case"], "keep_punctuation": text["keep_punctuation"]}
    command = find_training_command(subject.stage)
    task = command.import_task()(unflatten(command.settings_class, flags), header)
    if task.record.get("codebook_hash") != header.task.get("codebook_hash"):
        raise UserError(
            f"the labels in {label_dir} are from another codebook than {subject.path} was trained on",
            "Give the run's own --label-dir, or leave the flag out",
        )
    return task


def _drawn(count: int, duration_s: float) -> list[int]:
    """The same ones every time, and enough even if each lasts a tenth of a second."""
    size = min(count, int(10 * duration_s) + _SPARE_DRAWS)
    return list(np.random.default_rng(0).choice(count, size, replace=False).tolist())


def _task_utterances(task: LoopTask, duration_s: float) -> Iterator[tuple[Mapping[str, NDArray[Any]], int]]:
    items = task.datasets["train"]
    for item in _drawn(items.count(0), duration_s):
        draws = SampledItems.of(items, np.array([item]))
        if arrays := task.datasets["train"].load(draws).arrays:
            yield arrays, int(draws.lengths[0])


def _stand_ins(
    subject: Subject, read: Callable[[int], NDArray[np.float32]], indices: Iterable[int]
) -> Iterator[tuple[Mapping[str, NDArray[Any]], int]]:
    """Utterances with masks, and random targets for either stage."""
    rng, config = np.random.default_rng(0), subject.config
    for index in indices:
        try:
            samples = read(index)[:_STAND_IN_SAMPLES]
        except AudioError:
            continue
        num_tokens = config.num_output_frames(len(samples)) // _FRAMES_PER_TOKEN
        if num_tokens:
            inputs = fbank(samples) if config.input_spec.takes_fbank else samples
            mask = span_mask(config.input_spec.frames_of_samples(len(samples)), 0.5, 10, rng, min_spans=1)
            scored = np.flatnonzero(mask)
            arrays = {"inputs": inputs[None], "input_lengths": np.array([len(inputs)]), "frame_mask": mask[None]}
            arrays |= {"scored": scored, "weights": np.ones(len(scored), np.float32)}
            arrays["labels"] = rng.integers(subject.num_outputs, size=len(scored))
            arrays["tokens"] = rng.integers(1, max(2, subject.num_outputs), size=(1, num_tokens))
            yield arrays | {"token_lengths": np.array([num_tokens])}, len(samples)


def _take(source: Iterator[tuple[Mapping[str, NDArray[Any]], int]], duration_s: float) -> tuple[list[Utterance], float]:
    utterances: list[Utterance] = []
    seconds = 0.0
    for arrays, num_samples in source:
        utterances.append({name: torch.tensor(array) for name, array in arrays.items()})
        seconds += num_samples / SAMPLE_RATE
        if seconds >= duration_s:
            break
    if not utterances:
        raise UserError("the audio of the train cuts cannot be read", "`python -m manifests.check` lists the faults")
    return utterances, seconds
