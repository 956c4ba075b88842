"""The utterances that a model is diagnosed on.

The first of these that can be read is used: the dev cuts with their targets, the train cuts with theirs, the audio of
either with random targets, and the demo's synthetic speech with random targets.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from zipssl.asr.model import AsrModel
from zipssl.audio.fbank import fbank
from zipssl.audio.io import read_audio
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.config import unflatten
from zipssl.data.collation import Arrays
from zipssl.data.corpus import Corpus
from zipssl.data.dataset import Dataset, Split
from zipssl.data.masking import span_mask
from zipssl.errors import AudioError, UserError
from zipssl.messages import warn
from zipssl.models.encoder import EncoderModel
from zipssl.models.settings import EncoderSettings
from zipssl.tools.data_dirs import find_data_dirs
from zipssl.tools.demo import CORPUS
from zipssl.tools.diagnose.loading import InspectedModel
from zipssl.tools.stages import find_training_command
from zipssl.train.checkpointing import ExpDir
from zipssl.train.task import LoopTask, StepContext

Clips = Iterator[tuple[Arrays, int]]  # each a batch of one, with its length in samples
_SPLITS: tuple[Split, ...] = ("dev", "train")
_DEMO_SOURCE = "the demo's synthetic speech, with random targets"
_MAX_DRAWS = 5000
_MAX_CLIP_SAMPLES, _FRAMES_PER_TOKEN = 8 * SAMPLE_RATE, 5  # with random targets
# Write no cache, and need no file but the cuts and labels: the checkpoint has the tokens and the weights.
_OVERRIDES = {"on_the_fly_feats": True, "enable_musan": False, "max_dropped_share": 1.0, "transducer_backend": "torch"}
_OVERRIDES |= dict.fromkeys(["init", "model", "bpe_model", "lang_dir", "noise_cuts", "noise_prob", "mix_temperature"])
_OVERRIDES |= {"corpus": (), "corpus_weight": (), "mix_by": "corpus"}  # of a mix, the first corpus is enough
_OVERRIDES |= vars(EncoderSettings())  # It has the encoder's sizes too.


@dataclass(frozen=True)
class ProbeData:
    utterances: list[dict[str, Tensor]]  # batches of one, so that no padding enters the statistics
    seconds: float
    source: str
    task: LoopTask | None = None  # None if the targets are random
    why_stand_in: str | None = None

    def losses(self, model: EncoderModel, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        if self.task:
            return self.task.losses(model, batch, StepContext())
        if not isinstance(model, AsrModel):
            return dict(model(batch, None))
        frames, lengths, _ = model.encoder(batch["inputs"], batch["input_lengths"], frame_mask=batch["frame_mask"])
        tokens = batch["tokens"], batch["token_lengths"]
        return model.losses(frames, lengths, *tokens, warmup=1.0, regularisation=None) | {"frames": lengths.sum()}

    def to_json(self) -> dict[str, object]:
        kinds = {"random_targets": self.task is None, "demo_speech": self.source == _DEMO_SOURCE}
        sizes = {"utterances": len(self.utterances), "seconds": self.seconds}
        return {"source": self.source, "why_stand_in": self.why_stand_in, **kinds, **sizes}


def load_probe_data(
    inspected: InspectedModel, duration_s: float, manifest_dir: Path | None, label_dir: Path | None
) -> ProbeData:
    """It is an error if a folder that the user gave cannot be used. One that the checkpoint names may be gone."""
    flags = inspected.header.settings if inspected.header else {}
    cuts_dir, own_label_dir = find_data_dirs(ExpDir.containing(inspected.path, inspected.stage), flags, manifest_dir)
    why = "the audio of its transcribed or labelled cuts cannot be read"
    try:
        task = _rebuild_task(inspected, cuts_dir, label_dir or own_label_dir)
        for split in _SPLITS:
            if data := _take(_task_clips(task.datasets[split]), duration_s, f"the {split} cuts in {cuts_dir}"):
                return replace(data, task=task)
    except (UserError, OSError) as error:
        if label_dir and inspected.stage == "pretrain":
            raise
        why = error.cause.rstrip(".") if isinstance(error, UserError) else str(error)
    for split in _SPLITS:
        with suppress(UserError, OSError):
            corpus = Corpus.of_split(cuts_dir, split)
            source = f"the audio in {cuts_dir} ({split} cuts), with random targets"
            if data := _take(_random_target_clips(inspected, corpus.load_audio, len(corpus)), duration_s, source):
                return replace(data, why_stand_in=why)
    why = f"{cuts_dir} has no dev or train cuts whose audio can be read"
    paths = [] if manifest_dir else sorted(CORPUS.glob("*.opus"))
    clips = _random_target_clips(inspected, lambda index: read_audio(paths[index]), len(paths))
    if not (data := _take(clips, duration_s, _DEMO_SOURCE)):
        raise UserError(why, "Check --manifest-dir; `zipssl check` lists the faults in its cuts")
    warn(f"{why}, so {inspected.path} is run on the demo's synthetic speech; give --manifest-dir to use your own")
    return replace(data, why_stand_in=why)


def _rebuild_task(inspected: InspectedModel, manifest_dir: Path, label_dir: Path) -> LoopTask:
    header = inspected.header
    if inspected.is_user_task:
        raise UserError(f"the head and loss of the task {inspected.stage!r} are not in the checkpoint", "")
    if not header or not header.settings:
        raise UserError("the checkpoint does not say what it was trained on", "Leave out --label-dir")
    saved = {name: tuple(value) if isinstance(value, list) else value for name, value in header.settings.items()}
    flags = {**saved, **_OVERRIDES, "manifest_dir": manifest_dir, "label_dir": label_dir}
    if text := cast(Mapping[str, object] | None, header.task.get("normalisation")):
        flags |= {"text_case": text["case"], "keep_punctuation": text["keep_punctuation"]}
    command = find_training_command(inspected.stage)
    task = command.import_task()(unflatten(command.settings_class, flags), header)
    if task.record.get("codebook_hash") != header.task.get("codebook_hash"):
        raise UserError(
            f"the labels in {label_dir} are from another codebook than {inspected.path} was trained on",
            "Give the run's own --label-dir, or leave the flag out",
        )
    return task


def _draw_indices(count: int) -> list[int]:
    """The same ones every time. They are limited, so that a corpus whose audio is gone is not searched for hours."""
    return list(np.random.default_rng(0).choice(count, min(count, _MAX_DRAWS), replace=False).tolist())


def _task_clips(dataset: Dataset) -> Clips:
    for item in _draw_indices(dataset.count(0)):
        if arrays := dataset.join([dataset.load_item(0, item)]).arrays:
            yield arrays, int(dataset.lengths(0, np.array([item]))[0])


def _random_target_clips(inspected: InspectedModel, read: Callable[[int], np.ndarray], count: int) -> Clips:
    """Each has a frame mask, random labels for pretraining's head, and random tokens for a recogniser's."""
    rng, config = np.random.default_rng(0), inspected.config
    for index in _draw_indices(count):
        try:
            samples = read(index)[:_MAX_CLIP_SAMPLES]
        except AudioError:
            continue
        if num_tokens := config.num_output_frames(len(samples)) // _FRAMES_PER_TOKEN:
            inputs = fbank(samples) if config.input_spec.takes_fbank else samples
            mask = span_mask(config.input_spec.frames_of_samples(len(samples)), 0.5, 10, rng, min_spans=1)
            scored = np.flatnonzero(mask)
            arrays = {"inputs": inputs[None], "input_lengths": np.array([len(inputs)]), "frame_mask": mask[None]}
            arrays |= {"scored": scored, "weights": np.ones(len(scored), np.float32)}
            arrays["labels"] = rng.integers(inspected.num_outputs, size=len(scored))
            arrays["tokens"] = rng.integers(1, max(2, inspected.num_outputs), size=(1, num_tokens))
            yield arrays | {"token_lengths": np.array([num_tokens])}, len(samples)


def _take(clips: Clips, duration_s: float, source: str) -> ProbeData | None:
    utterances, seconds = [], 0.0
    for arrays, num_samples in clips:
        utterances.append({name: torch.tensor(array) for name, array in arrays.items()})
        if (seconds := seconds + num_samples / SAMPLE_RATE) >= duration_s:
            break
    return ProbeData(utterances, seconds, source) if utterances else None
