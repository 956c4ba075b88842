"""Speech recognition, as a task for the training loop."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from heapq import merge
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from finetune.dataset import AsrDataset
from finetune.error_counts import ERROR_SUMS, error_rates, error_sums
from finetune.pairs import SPEEDS, PairRule
from finetune.references import cut_hashes
from finetune.settings import MAX_DROPPED_SHARE, FinetuneSettings
from finetune.start import Start
from finetune.transcribed import Transcribed, all_texts, read_transcribed, with_texts
from zipssl.asr.config import SHAPE_SETTINGS
from zipssl.asr.heads.transducer import choose_recursion
from zipssl.asr.model import AsrModel
from zipssl.asr.record import AsrRecord
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.checkpoint import Checkpoint
from zipssl.data.corpora import Corpora
from zipssl.data.dataset import Split
from zipssl.data.entropy import entropy_nats
from zipssl.data.inputs import InputReader
from zipssl.data.masking import AugmentConfig
from zipssl.data.mix import as_dataset, cache_budget_bytes, dev_dataset, identity_of, train_parts
from zipssl.data.noise import NoiseSource
from zipssl.data.utterances import Utterances, describe_rows, total_duration_s
from zipssl.devices import upload
from zipssl.limits import LONGEST_TRANSCRIBED_S
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import EncoderModel
from zipssl.train.hardware import takes_gpu_path
from zipssl.train.presets import FINETUNE_PRESETS, FinetunePreset
from zipssl.train.task import LoopTask, StepContext

_BREAK_PROB, _PAUSE_PROB = 0.4, 0.2
_STUDENT_MASK_PROB = 0.25  # A model learns from its own text only if it now hears less than when it wrote it.
_SHORTEST_S = 0.04
_TRANSDUCER_WARMUP_UPDATES = 2000
_REMEMBERED_CUTS = 20_000  # the lowest hashes are a random sample, enough to show any large overlap
_SPEC_AUGMENT = AugmentConfig(mask_prob=0.15, frequency_masks=2)  # near what icefall's recognisers were trained with


class FinetuneTask(LoopTask):
    frame_name = "encoder frames"
    preset: FinetunePreset

    def __init__(self, settings: FinetuneSettings, resumed: Checkpoint | None) -> None:
        self._settings = settings
        self._on_gpu_path = takes_gpu_path(settings.training)
        super().__init__(settings, resumed)
        corpora = Corpora(settings.training.manifest_dirs, self.notes)
        limits_s = settings.durations.limits_s(_SHORTEST_S, LONGEST_TRANSCRIBED_S)
        cuts, dev_cuts = (read_transcribed(corpora, split, limits_s, self.notes) for split in ("train", "dev"))
        corpus_s = sum(total_duration_s(each.corpus, each.rows) for each in cuts.values())
        config, self.preset = self.choose_model(settings, resumed, corpus_s, FINETUNE_PRESETS)
        if config.frontend == "conv2d" and not resumed:
            self.preset = replace(self.preset, augment=_SPEC_AUGMENT)
        start = Start(settings, self.init, resumed, all_texts(cuts))
        self.init, self._vocabulary = start.init, (vocabulary := start.vocabulary)
        if start.kept and not resumed and any(each.is_model_labelled for each in cuts.values()):
            mask_prob = max(self.preset.augment.mask_prob, _STUDENT_MASK_PROB)
            self.preset = replace(self.preset, augment=replace(self.preset.augment, mask_prob=mask_prob))
        self._heads = heads = settings.heads.over(start.kept.heads if start.kept else None)
        switches = {name: value for name, value in vars(heads).items() if name.startswith("use_")}
        self.chosen_flags = switches | {"keep_heads": bool(start.kept)}
        if heads.use_transducer:
            choose_recursion(heads.transducer_backend)  # so that a missing k2 is reported now, and not by every rank
        cuts = with_texts(cuts, vocabulary.texts)
        kept_rate_hz = round(1 / config.output_frame_s) if start.kept else None
        self.encoder_config = _at_rate(
            config, settings.output_rate or kept_rate_hz or self._default_rate_hz(config, cuts)
        )
        self.frames_per_s = rate_hz = round(1 / self.encoder_config.output_frame_s)
        self.notes += [f"{vocabulary.summary}; heads: {', '.join(heads.names)}, at {rate_hz} Hz", *vocabulary.notes]
        self.notes += start.notes

        if markup := vocabulary.normalisation.describe_markup(all_texts(dev_cuts)):
            self.notes.append(f"dev: {markup}")
        by_corpus = self._datasets("train", corpora, cuts)
        dev = self._datasets("dev", corpora, with_texts(dev_cuts, map(vocabulary.normalisation, all_texts(dev_cuts))))
        noise, mix = self._noise(), settings.training.mix
        by_corpus = {name: replace(each, noise=noise, pause_prob=_PAUSE_PROB) for name, each in by_corpus.items()}
        parts = train_parts(by_corpus, mix)
        train = as_dataset(parts)
        self.datasets = {"train": train, "dev": dev_dataset(dev, mix, len(corpora.dirs) > 1)}
        for name, each in by_corpus.items():
            with corpora.naming(name):
                self.notes += [f"data: {describe_rows(each.inputs.corpus, each.pairs.rows)}", each.inputs.note]

        self.defaults = replace(
            self.preset.schedule_defaults(train.epoch_s(), self.is_pretrained, settings.freeze),
            loss_warmup_updates=_TRANSDUCER_WARMUP_UPDATES if heads.use_transducer else 0,
        )
        self._loss_names = tuple(heads.loss_weights())
        self.sum_names = ("loss", "frames", "tokens", *self._loss_names, *ERROR_SUMS)
        tokens = np.concatenate([each.pairs.tokens for each in by_corpus.values()])
        self._entropy_nats = max(entropy_nats(np.bincount(tokens)), 0.1)
        lengths = train.lengths(0, np.concatenate(list(train.named_items().values())))
        typical_s = float(np.quantile(lengths, 0.9)) / SAMPLE_RATE
        hashes = merge(*(cut_hashes(part.portion.corpus, np.asarray(part.portion.rows)) for part in parts))
        trained_on = tuple(islice(hashes, _REMEMBERED_CUTS))
        self.record = AsrRecord(heads, vocabulary.tokenizer, vocabulary.normalisation, typical_s, trained_on).to_dict()
        self.identity_data = identity_of(parts) | vocabulary.identity_data
        self.identity_flags = {
            "speed_perturb": settings.speed_perturb,
            "output_rate": rate_hz,
            "keep_heads": bool(start.kept),
            **vocabulary.identity_flags,
            **{name: value for name, value in asdict(heads).items() if name in SHAPE_SETTINGS},
        }

    def _default_rate_hz(self, config: EncoderConfig, cuts: Mapping[str, Transcribed]) -> int:
        tokenizer = self._vocabulary.tokenizer
        if tokenizer.is_subword:
            return 25
        if not self.preset.prefers_25_hz:
            return 50
        rule = PairRule(tokenizer, self._heads, _at_rate(config, 25), MAX_DROPPED_SHARE)
        return 25 if all(rule.dropped_share(*each) <= MAX_DROPPED_SHARE for each in cuts.values()) else 50

    def _datasets(self, split: Split, corpora: Corpora, cuts: Mapping[str, Transcribed]) -> dict[str, AsrDataset]:
        settings, config, seed = self._settings, self.encoder_config, self._settings.training.seed
        is_train, spec = split == "train", config.input_spec
        speeds = SPEEDS if is_train and settings.speed_perturb else (1.0,)
        augment = settings.masks.over(self.preset.augment) if is_train else AugmentConfig(mask_prob=0)
        rule = PairRule(self._vocabulary.tokenizer, self._heads, config, settings.max_dropped_share)
        cache_bytes = cache_budget_bytes(settings.training.cache_bytes, (each[:2] for each in cuts.values()), speeds)
        datasets = {}
        for name, (corpus, rows, texts) in cuts.items():
            with corpora.naming(name):
                pairs = rule.select(corpus, rows, texts, max(speeds), split, self.notes)
            utterances = Utterances(corpus, pairs.rows, seed, join=is_train, break_prob=_BREAK_PROB, mix_speakers=True)
            inputs = InputReader(corpus, pairs.rows, spec, cache_bytes, speeds, on_gpu_path=self._on_gpu_path)
            datasets[name] = AsrDataset(utterances, inputs, augment, config.input_dim, seed, pairs, rule, speeds)
        return datasets

    def _noise(self) -> NoiseSource | None:
        settings = self._settings
        musan_path = next(iter(settings.training.manifest_dirs.values())) / "musan_cuts.jsonl.gz"
        path = settings.noise_cuts or (musan_path if settings.enable_musan and musan_path.exists() else None)
        if settings.enable_musan and not path:
            self.notes.append(f"warning: --enable-musan is ignored, as there is no {musan_path}; see --noise-cuts")
        if not path:
            return None
        noise = NoiseSource.open(path, self.encoder_config.input_spec, settings.training.cache_bytes, self._on_gpu_path)
        self.notes.append(noise.note)
        return noise

    def build_model(self) -> EncoderModel:
        return AsrModel(self.encoder_config, self._heads, self._vocabulary.tokenizer.vocab_size)

    def can_reuse_heads(self, record: Mapping[str, object]) -> bool:
        return record.get("tokenizer") == self.record["tokenizer"]

    def losses(self, model: EncoderModel, tensors: Mapping[str, Tensor], step: StepContext) -> dict[str, Tensor]:
        assert isinstance(model, AsrModel)
        frames = self.encode(model, tensors, step).frames
        lengths = self.encoder_config.output_lengths(tensors["input_lengths"])  # on the host, unlike the encoder's
        tokens, token_lengths = tensors["tokens"], tensors["token_lengths"]
        sums = model.losses(
            frames, lengths, tokens, token_lengths, warmup=step.loss_warmup, regularisation=step.regularisation
        )
        sums["frames"], sums["tokens"] = upload(torch.stack([lengths.sum(), token_lengths.sum()]), frames.device)
        return sums | error_sums(model, self._vocabulary.tokenizer, frames, lengths, tensors)

    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        losses = {name: sums[name] / sums["frames"] for name in self._loss_names if len(self._loss_names) > 1}
        return losses | error_rates(sums)

    def loss_over_guessing(self, sums: Mapping[str, float]) -> float:
        # Prefer CTC: the other heads' losses also fall by learning the language alone, without the audio.
        name = next(name for name in ("ctc_loss", "pruned_loss", "attention_loss") if name in self._loss_names)
        return sums[name] / max(sums["tokens"], 1) / self._entropy_nats


def _at_rate(config: EncoderConfig, rate_hz: int) -> EncoderConfig:
    return replace(config, output_downsampling_factor=max(1, int(config.input_spec.rate_hz / rate_hz)))
