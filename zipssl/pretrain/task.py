"""Masked prediction, as a task for the training loop."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np
from torch import Tensor

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.checkpoint import Checkpoint
from zipssl.data.corpora import Corpora
from zipssl.data.corpus import Corpus
from zipssl.data.dataset import Split
from zipssl.data.entropy import entropy_nats
from zipssl.data.inputs import InputReader
from zipssl.data.labels.store import LabelStore
from zipssl.data.mix import as_dataset, cache_budget_bytes, dev_dataset, identity_of, train_parts
from zipssl.data.mix_settings import label_dir_of
from zipssl.data.noise import NoiseRule, NoiseSource
from zipssl.data.utterances import SHORT_S, RowIndices, Utterances, describe_rows, rows_within, total_duration_s
from zipssl.errors import UserError
from zipssl.messages import format_count
from zipssl.models.encoder import EncoderModel
from zipssl.pretrain.dataset import PretrainDataset
from zipssl.pretrain.model import PretrainModel
from zipssl.pretrain.presets import PRESETS, PretrainPreset
from zipssl.pretrain.settings import NOISE_PROB, PretrainSettings
from zipssl.train.hardware import takes_gpu_path
from zipssl.train.task import LoopTask, StepContext

# WavLM's. Covering under half of the utterance leaves no doubt about which speaker is to be predicted.
_OVERLAP_SNR_DB, _NOISE_SNR_DB, _MAX_COVERED_SHARE = (-5.0, 5.0), (-5.0, 20.0), 0.5


class PretrainTask(LoopTask):
    frame_name = "masked frames"
    sum_names = ("loss", "frames", "masked_loss", "correct", "commonest")
    preset: PretrainPreset

    def __init__(self, settings: PretrainSettings, resumed: Checkpoint | None) -> None:
        super().__init__(settings, resumed)
        self._settings, training = settings, settings.training
        self._corpora = corpora = Corpora(training.manifest_dirs, self.notes)
        corpus_s = sum(map(total_duration_s, corpora.train.values()))
        config, self.preset = self.choose_model(settings, resumed, corpus_s, PRESETS)
        self.encoder_config = replace(config, output_downsampling_factor=1)
        # A resume goes by its flags, as a run from before this default has none in its saved preset.
        usual = cast(float, resumed.settings["pred_nomask_weight"]) if resumed else self.preset.unmasked_weight
        self._unmasked_weight = usual if settings.pred_nomask_weight is None else settings.pred_nomask_weight
        self.chosen_flags = {"pred_nomask_weight": self._unmasked_weight}
        by_corpus = self._with_noise(self._datasets("train", corpora.train))
        parts = train_parts(by_corpus, training.mix)
        dev = {name: dataset.for_validation() for name, dataset in self._datasets("dev", corpora.dev).items()}
        self.datasets = {"train": as_dataset(parts), "dev": dev_dataset(dev, training.mix, len(by_corpus) > 1)}

        first, stores = next(iter(by_corpus.values())), {name: each.labels for name, each in by_corpus.items()}
        _check_one_codebook(stores)
        labels, crop_s = first.labels, first.crop_frames / config.input_spec.rate_hz
        counts = [stores[part.portion.corpus_name].counts for part in parts]
        drawn = np.sum([part.share * own / max(own.sum(), 1) for part, own in zip(parts, counts, strict=True)], axis=0)
        self._num_classes, self._commonest_label = labels.num_classes, int(drawn.argmax())
        self._entropy_nats = max(entropy_nats(drawn), 1e-3)
        self.defaults = self.preset.schedule_defaults(corpus_s / 3600, self.datasets["train"].epoch_s())
        self.frames_per_s = config.input_spec.rate_hz * first.augment.masked_share
        self.record = {"num_classes": labels.num_classes, "codebook_hash": labels.codebook_hash}
        self.identity_flags = {"logit_temp": settings.logit_temp, "crop_duration": crop_s}
        self.identity_data = identity_of(parts) | {
            "label_classes": labels.num_classes,
            "label_rate_hz": labels.rate_hz,
            "codebook": labels.codebook_hash,
        }
        for name, dataset in by_corpus.items():
            with corpora.naming(name):
                self.notes += _describe(dataset, crop_s)

    def _datasets(self, split: Split, corpora: Mapping[str, Corpus]) -> dict[str, PretrainDataset]:
        limits_s = self._settings.durations.limits_s(2 / self.encoder_config.input_spec.rate_hz)
        chosen, datasets = {}, {}
        for name, corpus in corpora.items():
            with self._corpora.naming(name):
                chosen[name] = corpus, rows_within(corpus, range(len(corpus)), limits_s, split, self.notes)
        cache_bytes = cache_budget_bytes(self._settings.training.cache_bytes, chosen.values())
        for name, (corpus, rows) in chosen.items():
            with self._corpora.naming(name):
                label_dir = label_dir_of(name, self._corpora.dirs[name], self._settings.label_dir)
                labels = LabelStore.open(label_dir, split, corpus)
                datasets[name] = self._dataset(split, corpus, rows, labels, cache_bytes)
        return datasets

    def _dataset(
        self, split: Split, corpus: Corpus, rows: RowIndices, labels: LabelStore, cache_bytes: int
    ) -> PretrainDataset:
        settings, training, spec = self._settings, self._settings.training, self.encoder_config.input_spec
        crop_s = settings.crop_duration or (settings.max_sample_size or 0) / SAMPLE_RATE or self.preset.crop_s
        return PretrainDataset(
            Utterances(corpus, rows, training.seed if split == "train" else 0, join=True),
            InputReader(corpus, rows, spec, cache_bytes, on_gpu_path=takes_gpu_path(training)),
            settings.masks.over(self.preset.augment),
            self.encoder_config.input_dim,
            training.seed,
            labels,
            int(crop_s * spec.rate_hz),
            settings.pred_masked_weight,
            self._unmasked_weight,
        )

    def _with_noise(self, datasets: Mapping[str, PretrainDataset]) -> dict[str, PretrainDataset]:
        """The other utterance comes from the same corpus, never from the batch, which follows the hardware."""
        settings, inputs = self._settings, next(iter(datasets.values())).inputs
        overlap, recorded = NoiseRule(settings.overlap_prob, _OVERLAP_SNR_DB, _MAX_COVERED_SHARE), []
        if overlap.prob:
            self.notes.append(f"overlap: another utterance is mixed into {overlap.prob:.0%} of them")
        if settings.noise_cuts:
            rule = NoiseRule(settings.noise_prob or NOISE_PROB, _NOISE_SNR_DB, _MAX_COVERED_SHARE)
            # Both kinds of noise share a batch's table, so they must both be samples or both be filterbanks.
            cache_bytes = 0 if inputs.fbank_on_device else settings.training.cache_bytes
            recorded = [NoiseSource.open(settings.noise_cuts, inputs.spec, cache_bytes, inputs.fbank_on_device, rule)]
            self.notes.append(recorded[0].note)
        noisy = {}
        for name, each in datasets.items():
            others = [NoiseSource(each.inputs, each.utterances.rows, overlap)] if overlap.prob else []
            noisy[name] = replace(each, noises=(*others, *recorded))
        return noisy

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


def _check_one_codebook(stores: Mapping[str, LabelStore]) -> None:
    (first_name, first), *others = stores.items()
    for name, other in others:
        if any(getattr(first, key) != getattr(other, key) for key in ("codebook_hash", "num_classes", "rate_hz")):
            raise UserError(
                f"the labels of {first_name} and {name} are from different codebooks",
                "Run `python -m ssl.kmeans` with the same --corpus flags, and with --overwrite or a new --label-dir",
            )


def _describe(dataset: PretrainDataset, crop_s: float) -> list[str]:
    cuts = describe_rows(dataset.inputs.corpus, dataset.utterances.rows)
    masked = f"{dataset.augment.masked_share:.0%} of the frames are masked"
    notes = [f"data: {cuts}, cropped to {crop_s:g} s; {masked}", dataset.inputs.note]
    if num_short := dataset.utterances.num_short:
        notes.append(f"joined by speaker: {format_count(num_short, 'clip')} under {SHORT_S:g} s")
    return notes
