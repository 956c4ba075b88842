"""Masked prediction, as a task for the training loop."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.checkpoint import Checkpoint
from zipssl.data.corpus import Corpus
from zipssl.data.dataset import Split
from zipssl.data.entropy import entropy_nats
from zipssl.data.epoch_order import epoch_duration_s
from zipssl.data.inputs import InputReader
from zipssl.data.labels.store import LabelStore
from zipssl.data.utterances import SHORT_S, Utterances, describe_rows, rows_within, total_duration_s
from zipssl.messages import format_count
from zipssl.models.encoder import EncoderModel
from zipssl.paths import labels_in
from zipssl.pretrain.dataset import PretrainDataset
from zipssl.pretrain.model import PretrainModel
from zipssl.pretrain.presets import PRESETS, PretrainPreset
from zipssl.pretrain.settings import PretrainSettings
from zipssl.train.hardware import takes_gpu_path
from zipssl.train.task import LoopTask, StepContext


class PretrainTask(LoopTask):
    frame_name = "masked frames"
    sum_names = ("loss", "frames", "masked_loss", "correct", "commonest")
    preset: PretrainPreset

    def __init__(self, settings: PretrainSettings, resumed: Checkpoint | None) -> None:
        corpus = Corpus.of_split(settings.training.manifest_dir, "train")
        super().__init__(settings, resumed)
        self._settings, corpus_s = settings, total_duration_s(corpus)
        config, self.preset = self.choose_model(settings, resumed, corpus_s, PRESETS)
        self.encoder_config = replace(config, output_downsampling_factor=1)
        dev_corpus = Corpus.of_split(settings.training.manifest_dir, "dev")
        train = self._dataset(corpus, "train")
        self.datasets = {"train": train, "dev": self._dataset(dev_corpus, "dev").for_validation()}

        labels, rows, crop_s = train.labels, train.utterances.rows, train.crop_frames / config.input_spec.rate_hz
        self._num_classes, self._commonest_label = labels.num_classes, int(labels.counts.argmax())
        self._entropy_nats = max(entropy_nats(labels.counts), 1e-3)
        self.defaults = self.preset.schedule_defaults(corpus_s / 3600, epoch_duration_s(train))
        self.frames_per_s = config.input_spec.rate_hz * train.augment.masked_share
        self.record = {"num_classes": labels.num_classes, "codebook_hash": labels.codebook_hash}
        self.identity_flags = {"logit_temp": settings.logit_temp, "crop_duration": crop_s}
        self.identity_data = {
            "cuts": corpus.fingerprint,
            "cuts_in_use": len(rows),
            "label_classes": labels.num_classes,
            "label_rate_hz": labels.rate_hz,
            "codebook": labels.codebook_hash,
        }
        masked = f"{train.augment.masked_share:.0%} of the frames are masked"
        self.notes += [f"data: {describe_rows(corpus, rows)}, cropped to {crop_s:g} s; {masked}", train.inputs.note]
        if num_short := train.utterances.num_short:
            self.notes.append(f"joined by speaker: {format_count(num_short, 'clip')} under {SHORT_S:g} s")

    def _dataset(self, corpus: Corpus, split: Split) -> PretrainDataset:
        settings, training, spec = self._settings, self._settings.training, self.encoder_config.input_spec
        labels = LabelStore.open(settings.label_dir or labels_in(training.manifest_dir), split, corpus)
        rows = rows_within(corpus, range(len(corpus)), settings.durations.limits_s(2 / spec.rate_hz), split, self.notes)
        crop_s = settings.crop_duration or (settings.max_sample_size or 0) / SAMPLE_RATE or self.preset.crop_s
        return PretrainDataset(
            Utterances(corpus, rows, training.seed if split == "train" else 0, join=True),
            InputReader(corpus, rows, spec, training.cache_bytes, on_gpu_path=takes_gpu_path(training)),
            settings.masks.over(self.preset.augment),
            self.encoder_config.input_dim,
            training.seed,
            labels,
            int(crop_s * spec.rate_hz),
            settings.pred_masked_weight,
            settings.pred_nomask_weight,
        )

    def build_model(self) -> EncoderModel:
        settings = self._settings
        return PretrainModel(self.encoder_config, self._num_classes, settings.logit_temp, settings.loss_weights)

    def losses(self, model: EncoderModel, tensors: Mapping[str, Tensor], step: StepContext) -> dict[str, Tensor]:
        masked = tensors["frame_mask"].flatten().index_select(0, tensors["scored"])
        commonest = ((tensors["labels"] == self._commonest_label) & masked).sum()
        batch = {**tensors, "inputs": self.datasets["train"].make_inputs(tensors)}
        return {**model(batch, step.regularisation), "commonest": commonest}

    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        frames = sums["frames"]
        return {"masked_accuracy": sums["correct"] / frames, "commonest_accuracy": sums["commonest"] / frames}

    def loss_over_guessing(self, sums: Mapping[str, float]) -> float:
        return sums["masked_loss"] / sums["frames"] / self._entropy_nats
