"""Masked prediction, as a task for the training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from manifests.corpus import Corpus
from manifests.inputs import Inputs
from manifests.labels.store import LabelStore
from manifests.utterances import SHORT_S, Utterances, hours_of, rows_within
from pretraining.examples import Examples, join
from pretraining.model import PretrainModel
from pretraining.recipes import PRESETS, Preset
from pretraining.settings import PretrainSettings
from zipcore.augmentation import make_inputs
from zipcore.entropy import entropy_nats
from zipcore.places import labels_in
from zipcore.pretrained import read_encoder
from zipcore.rates import FRAME_RATE_HZ, SAMPLE_RATE
from zipcore.training.first_weights import give_first_weights
from zipcore.training.hardware import takes_gpu_path
from zipcore.training.order import Integers, epoch_duration_s
from zipcore.training.planner import Draws
from zipcore.training.sizes import choose_encoder, encoder_identity, kept_preset
from zipcore.training.task import Batch, Split, Step


class PretrainTask:
    stage = "pretrain"
    sum_names: tuple[str, ...] = ("loss", "frames", "masked_loss", "correct", "commonest")
    frame_name = "masked frames"

    def __init__(self, settings: PretrainSettings, resumed: Mapping[str, Any] | None) -> None:
        self._settings, training = settings, settings.training
        corpus = Corpus.of_split(training.manifest_dir, "train")
        self._init = read_encoder(training.init) if training.init and not resumed else None
        hours = hours_of(corpus, range(len(corpus)))
        config, name, choice = choose_encoder(settings.encoder, training.model, hours, resumed, self._init)
        self.encoder_config = replace(config, output_downsampling_factor=1)
        self.notes = [choice]
        self.preset: Preset = kept_preset(PRESETS[name], resumed)
        dev_corpus = Corpus.of_split(training.manifest_dir, "dev")
        train = self._examples(corpus, "train")
        self._splits = {"train": train, "dev": self._examples(dev_corpus, "dev").for_validation()}

        labels = train.labels
        self._entropy_nats = max(entropy_nats(labels.counts), 1e-3)
        self._commonest_label = int(labels.counts.argmax())
        self.recipe = self.preset.recipe(hours, epoch_duration_s(train))
        self.frames_per_s = FRAME_RATE_HZ * train.corruption.masked_share
        self.record: dict[str, Any] = {"num_classes": labels.num_classes, "codebook_hash": labels.codebook_hash}
        self.identity = {
            "cuts": corpus.fingerprint,
            "labels": f"{labels.num_classes} classes at {labels.rate_hz} Hz from codebook {labels.codebook_hash}",
            "cuts in use": len(train.utterances.rows),
            "--logit-temp": settings.logit_temp,
            "--crop-duration": train.crop_frames / FRAME_RATE_HZ,
            **encoder_identity(self.encoder_config),
        }
        self.notes += [
            f"data: {hours_of(corpus, train.utterances.rows):.4g} h in {len(train.utterances.rows):,} cuts, cropped to "
            f"{train.crop_frames / FRAME_RATE_HZ:g} s; {train.corruption.masked_share:.0%} of the frames are masked",
            train.inputs.note,
        ]
        if train.utterances.num_short:
            self.notes.append(f"{train.utterances.num_short:,} clips under {SHORT_S:g} s are joined, by speaker")

    def _examples(self, corpus: Corpus, split: Split) -> Examples:
        settings, training = self._settings, self._settings.training
        labels = LabelStore.open(settings.label_dir or labels_in(training.manifest_dir), split, corpus)
        rows = rows_within(corpus, range(len(corpus)), settings.durations.limits_s(), split, self.notes)
        crop_s = settings.crop_duration or (settings.max_sample_size or 0) / SAMPLE_RATE or self.preset.crop_s
        return Examples(
            Utterances(corpus, rows, training.seed if split == "train" else 0, join=True),
            Inputs(corpus, rows, self.encoder_config, training.cache_bytes, on_gpu_path=takes_gpu_path(training)),
            labels,
            int(crop_s * FRAME_RATE_HZ),
            settings.masks.over(self.preset.corruption),
            training.seed,
            settings.pred_masked_weight,
            settings.pred_nomask_weight,
        )

    def items(self, split: Split) -> Examples:
        return self._splits[split]

    def heaviest_items(self) -> list[Integers]:
        count = self._splits["train"].count(0)
        return [np.arange(max(0, count - 4), count)]

    def build_model(self) -> nn.Module:
        settings = self._settings
        return PretrainModel(
            self.encoder_config, self.record["num_classes"], settings.logit_temp, settings.loss_weights
        )

    def initialise(self, model: nn.Module) -> None:
        # A classifier over another codebook's clusters is worse than none.
        same_labels = bool(self._init and self._init.checkpoint and self._init.checkpoint["task"] == self.record)
        give_first_weights(model, self._init, same_labels, self._splits["train"].inputs.sample_fbank)
        self._init = None

    def load(self, split: Split, draws: Draws) -> Batch:
        return self._splits[split].load(draws)

    def join(self, batches: Sequence[Batch]) -> Batch:
        return join(batches)

    def losses(self, model: nn.Module, tensors: Mapping[str, Tensor], step: Step) -> dict[str, Tensor]:
        masked = tensors["frame_mask"].flatten().index_select(0, tensors["scored"])
        commonest = ((tensors["labels"] == self._commonest_label) & masked).sum()
        batch = {**tensors, "inputs": make_inputs(tensors, self.encoder_config)}
        return {**model(batch, step.regularisation), "commonest": commonest}

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        frames = sums["frames"]
        return {"masked_accuracy": sums["correct"] / frames, "commonest_accuracy": sums["commonest"] / frames}

    def loss_over_guessing(self, sums: Mapping[str, float]) -> float:
        return sums["masked_loss"] / sums["frames"] / self._entropy_nats
