"""A `zipssl.Task` as the loop's `LoopTask`."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.checkpoint import Checkpoint
from zipssl.custom.task import CutInfo, EncodedBatch, Task
from zipssl.data.corpora import Corpora
from zipssl.data.corpus import Corpus
from zipssl.data.dataset import Batch, Split
from zipssl.data.inputs import InputReader
from zipssl.data.masking import AugmentConfig
from zipssl.data.mix import as_dataset, cache_budget_bytes, dev_dataset, identity_of, train_parts
from zipssl.data.utterance_builder import UtteranceBuilder
from zipssl.data.utterance_dataset import UtteranceDataset
from zipssl.data.utterances import Utterances, describe_rows, rows_within, total_duration_s
from zipssl.devices import upload
from zipssl.errors import UserError
from zipssl.limits import LONGEST_TRANSCRIBED_S
from zipssl.models.encoder import EncoderModel
from zipssl.models.registry import build_encoder
from zipssl.models.settings import EncoderSettings
from zipssl.models.shapes import valid_frames
from zipssl.rng import keyed_rng
from zipssl.train.hardware import takes_gpu_path
from zipssl.train.presets import FINETUNE_PRESETS, FinetunePreset
from zipssl.train.settings import DurationSettings, FreezeSettings, MaskSettings, TrainingSettings
from zipssl.train.task import LoopTask, StepContext


@dataclass(frozen=True)
class TaskSettings:
    """Train a head of your own on an encoder. Repeat the command to resume."""

    training: TrainingSettings = field(default_factory=TrainingSettings)
    freeze: FreezeSettings = field(default_factory=FreezeSettings)
    durations: DurationSettings = field(default_factory=DurationSettings)
    masks: MaskSettings = field(default_factory=MaskSettings)
    encoder: EncoderSettings = field(default_factory=EncoderSettings)


def _target_of(task: Task, corpus: Corpus, row: int) -> np.ndarray | None:
    cut = corpus.cut(row)
    target = task.target(CutInfo(cut.id, int(corpus.num_samples[row]) / SAMPLE_RATE, cut.text, cut.speaker, cut.audio))
    if target is None:
        return None
    with suppress(ValueError):  # lists of unequal lengths
        array = np.asarray(target)
        if array.ndim <= 1 and array.dtype.kind in "biuf" and np.isfinite(array).all():
            # An empty list is float by default, which would make floats of a whole batch of token ids.
            return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
    raise UserError(f"the target of cut {cut.id} is {target!r}", "Return a finite number, a list of them, or None")


@dataclass(frozen=True)
class _TargetDataset(UtteranceDataset):
    task: Task
    has_one_target_per_cut: bool
    has_float_targets: bool  # then all are floats, or a batch would have the type of its first target

    @property
    def mixes_lengths(self) -> bool:
        """Classes such as keywords differ in duration, so sorting by length would give updates of a single class."""
        return self.has_one_target_per_cut

    def load_item(self, epoch: int, item: int) -> Batch:
        corpus, (row,), batch = self.inputs.corpus, self.utterances.rows_of(epoch, item), Batch({}, [])
        frames, target = self.read(row, batch), _target_of(self.task, corpus, row)
        if frames is None or target is None:
            return batch
        builder = UtteranceBuilder(self.inputs)
        builder.add(frames, 0, len(frames))
        rng = keyed_rng(self.seed, "augment", epoch, int(corpus.id_hashes[row]))
        arrays = builder.build(self.augment, self.num_channels, rng)
        target = target.astype(np.float32) if self.has_float_targets else target
        return replace(batch, arrays=arrays | {"targets": target[None], "target_lengths": np.array([target.size])})


class TaskAdapter(LoopTask):
    frame_name = "encoder frames"
    preset: FinetunePreset

    def __init__(self, task: Task, settings: TaskSettings, resumed: Checkpoint | None) -> None:
        super().__init__(settings, resumed)
        self._task, self._settings, mix = task, settings, settings.training.mix
        corpora = Corpora(settings.training.manifest_dirs, self.notes)
        corpus_s = sum(map(total_duration_s, corpora.train.values()))
        config, self.preset = self.choose_model(settings, resumed, corpus_s, FINETUNE_PRESETS)
        self.encoder_config = replace(config, output_downsampling_factor=1)
        train, checksum = self._datasets(corpora, "train", settings.masks.over(self.preset.augment), False)
        has_floats = any(each.has_float_targets for each in train.values())
        dev, _ = self._datasets(corpora, "dev", AugmentConfig(0), has_floats)
        parts = train_parts(train, mix)
        self.datasets = {"train": as_dataset(parts), "dev": dev_dataset(dev, mix, len(train) > 1)}
        epoch_s = self.datasets["train"].epoch_s()
        self.defaults = self.preset.schedule_defaults(epoch_s, self.is_pretrained, settings.freeze)
        self.sum_names, self.frames_per_s = ("loss", "frames", *task.metrics), config.input_spec.rate_hz
        self.record, self.identity_flags = {"name": task.name}, {}
        head = [f"{key} {tuple(value.shape)}" for key, value in self._head().state_dict().items()]
        self.identity_data = {**identity_of(parts), "targets": checksum, "head": head}
        for name, each in train.items():
            with corpora.naming(name):
                self.notes += [f"data: {describe_rows(each.inputs.corpus, each.utterances.rows)}", each.inputs.note]

    def _datasets(
        self, corpora: Corpora, split: Split, augment: AugmentConfig, has_floats: bool
    ) -> tuple[dict[str, _TargetDataset], str]:
        """With the checksum of their targets."""
        training, config = self._settings.training, self.encoder_config
        limits_s = self._settings.durations.limits_s(2 / config.input_spec.rate_hz, LONGEST_TRANSCRIBED_S)
        chosen, digest, ndims = {}, hashlib.blake2b(digest_size=8), set()
        for name, corpus in (corpora.train if split == "train" else corpora.dev).items():
            with corpora.naming(name):
                kept = []
                for row in rows_within(corpus, range(len(corpus)), limits_s, split, self.notes):
                    if (target := _target_of(self._task, corpus, row)) is not None:
                        kept.append(row)
                        ndims.add(target.ndim)
                        has_floats |= target.dtype == np.float32
                        digest.update(target.tobytes() + b"\n")
            chosen[name] = corpus, np.array(kept, np.int64)
        if len(ndims) > 1:
            raise UserError("some targets are numbers and others sequences", "Return one kind from `target`")
        if not ndims and split == "train":
            paths = " and ".join(str(corpus.cuts_path) for corpus in corpora.train.values())
            raise UserError(f"`target` gave None for every cut in {paths}", "Give some of them a target")
        if not ndims:
            self.notes.append("warning: no dev cut has a target, so there is no validation")
        cache_bytes, datasets = cache_budget_bytes(training.cache_bytes, chosen.values()), {}
        for name, (corpus, rows) in chosen.items():
            inputs = InputReader(corpus, rows, config.input_spec, cache_bytes, on_gpu_path=takes_gpu_path(training))
            utterances = Utterances(corpus, rows, training.seed, join=False)
            datasets[name] = _TargetDataset(
                utterances, inputs, augment, config.input_dim, training.seed, self._task, 0 in ndims, has_floats
            )
        return datasets, digest.hexdigest()

    def _head(self) -> nn.Module:
        head = self._task.build_head(self.encoder_config.output_dim)
        if not isinstance(head, nn.Module) or not list(head.parameters()):
            raise UserError("`build_head` gave no module with parameters", "Return one, such as a torch.nn.Linear")
        # Buffers are not all-reduced, so each rank's running statistics would drift apart and change the run.
        if any(getattr(module, "track_running_stats", False) for module in head.modules()):
            raise UserError("the head keeps running statistics, as BatchNorm does", "Use LayerNorm in its place")
        return head

    def build_model(self) -> EncoderModel:
        model = EncoderModel(build_encoder(self.encoder_config))
        model.head = self._head()
        return model

    def losses(self, model: EncoderModel, tensors: Mapping[str, Tensor], step: StepContext) -> dict[str, Tensor]:
        frames, lengths, _ = self.encode(model, tensors, step)
        frames = frames.masked_fill(~valid_frames(lengths, frames.shape[1]), 0.0)
        batch = EncodedBatch(frames, lengths, tensors["targets"], tensors["target_lengths"], tensors["frame_mask"])
        given = self._task.losses(model.get_submodule("head"), batch)
        sums = {}
        for name in ("loss", "count", *self._task.metrics):
            if not isinstance(given, Mapping) or name not in given or (value := torch.as_tensor(given[name])).ndim:
                raise UserError(
                    f"`losses` gave no single number for {name!r}", "Return a dictionary with its sum over the batch"
                )
            sums["frames" if name == "count" else name] = upload(value, frames.device)
        if torch.is_grad_enabled() and not sums["loss"].requires_grad:
            raise UserError(
                "the loss has no gradient", "Compute it from the head's output, without .item() or .detach()"
            )
        return sums

    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: sums[name] / sums["frames"] for name in self._task.metrics}

    def loss_over_guessing(self, sums: Mapping[str, float]) -> float:
        return sums["loss"] / sums["frames"] / self._task.chance_loss
