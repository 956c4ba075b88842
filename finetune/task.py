"""Speech recognition, as a task for the training loop."""

from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from finetune.dataset import AsrDataset
from finetune.pairs import SPEEDS, PairRule
from finetune.references import cut_hashes
from finetune.settings import MAX_DROPPED_SHARE, FinetuneSettings
from finetune.vocabulary import Vocabulary
from zipssl.asr.heads.transducer import choose_recursion
from zipssl.asr.model import AsrModel
from zipssl.asr.record import AsrRecord
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.checkpoint import Checkpoint
from zipssl.data.corpus import Corpus
from zipssl.data.dataset import Split
from zipssl.data.entropy import entropy_nats
from zipssl.data.epoch_order import IntArray, epoch_duration_s
from zipssl.data.inputs import InputReader
from zipssl.data.masking import AugmentConfig
from zipssl.data.noise import NoiseSource
from zipssl.data.utterances import Utterances, describe_rows, rows_within, total_duration_s
from zipssl.devices import upload
from zipssl.errors import UserError
from zipssl.limits import LONGEST_TRANSCRIBED_S
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import EncoderModel
from zipssl.train.hardware import takes_gpu_path
from zipssl.train.presets import FINETUNE_PRESETS, FinetunePreset
from zipssl.train.task import LoopTask, StepContext

_BREAK_PROB, _PAUSE_PROB = 0.4, 0.2
_SHORTEST_S = 0.04
_TRANSDUCER_WARMUP_UPDATES = 2000
_REMEMBERED_CUTS = 20_000  # the lowest hashes are a random sample, enough to show any large overlap
_HEAD_SHAPES = ("_dim", "_layers", "_heads", "context_size", "use_ctc", "use_transducer", "use_attention_decoder")


class FinetuneTask(LoopTask):
    frame_name = "encoder frames"
    preset: FinetunePreset

    def __init__(self, settings: FinetuneSettings, resumed: Checkpoint | None) -> None:
        self._settings, heads = settings, settings.heads
        self._on_gpu_path = takes_gpu_path(settings.training)
        if heads.use_transducer:
            choose_recursion(heads.transducer_backend)  # so that a missing k2 is reported now, and not by every rank
        super().__init__(settings, resumed)
        corpus, rows, raw_texts = self._transcribed("train")
        config, self.preset = self.choose_model(settings, resumed, total_duration_s(corpus, rows), FINETUNE_PRESETS)
        self._vocabulary = vocabulary = Vocabulary(settings.text, raw_texts, resumed)
        self.encoder_config = _at_rate(config, settings.output_rate or self._default_rate_hz(config, corpus, rows))
        self.frames_per_s = rate_hz = round(1 / self.encoder_config.output_frame_s)
        self.notes += [f"{vocabulary.summary}; heads: {', '.join(heads.names)}, at {rate_hz} Hz", *vocabulary.notes]

        dev_corpus, dev_rows, dev_texts = self._transcribed("dev")
        if markup := vocabulary.normalisation.describe_markup(dev_texts):
            self.notes.append(f"dev: {markup}")
        train = self._dataset("train", corpus, rows, vocabulary.texts)
        dev = self._dataset("dev", dev_corpus, dev_rows, [vocabulary.normalisation(text) for text in dev_texts])
        train = replace(train, noise=self._noise(), pause_prob=_PAUSE_PROB)
        self.datasets = {"train": train, "dev": dev}
        self.notes += [f"data: {describe_rows(corpus, train.pairs.rows)}", train.inputs.note]

        self.defaults = replace(
            self.preset.schedule_defaults(epoch_duration_s(train), self.is_pretrained, settings.freeze),
            loss_warmup_updates=_TRANSDUCER_WARMUP_UPDATES if heads.use_transducer else 0,
        )
        self._loss_names = tuple(heads.loss_weights())
        self.sum_names = ("loss", "frames", "tokens", *self._loss_names)
        self._entropy_nats = max(entropy_nats(np.bincount(train.pairs.tokens)), 0.1)
        typical_s = float(np.quantile(train.lengths(0, np.arange(train.count(0))), 0.9)) / SAMPLE_RATE
        trained_on = tuple(cut_hashes(corpus, train.pairs.rows)[:_REMEMBERED_CUTS])
        self.record = AsrRecord(heads, vocabulary.tokenizer, vocabulary.normalisation, typical_s, trained_on).to_dict()
        self.identity_data = {
            "cuts": corpus.fingerprint,
            "cuts_in_use": len(train.pairs.rows),
            **vocabulary.identity_data,
        }
        self.identity_flags = {
            "speed_perturb": settings.speed_perturb,
            "output_rate": rate_hz,
            **vocabulary.identity_flags,
            **{name: value for name, value in asdict(heads).items() if name.endswith(_HEAD_SHAPES)},
        }

    def _default_rate_hz(self, config: EncoderConfig, corpus: Corpus, rows: IntArray) -> int:
        tokenizer, texts = self._vocabulary.tokenizer, self._vocabulary.texts
        if tokenizer.is_subword:
            return 25
        if not self.preset.prefers_25_hz:
            return 50
        rule = PairRule(tokenizer, self._settings.heads, _at_rate(config, 25), MAX_DROPPED_SHARE)
        return 25 if rule.dropped_share(corpus, rows, texts) <= MAX_DROPPED_SHARE else 50

    def _transcribed(self, split: Split) -> tuple[Corpus, IntArray, list[str]]:
        corpus = Corpus.of_split(self._settings.training.manifest_dir, split)
        rows = np.flatnonzero(corpus.has_text)
        if not len(rows) and split == "train":
            raise UserError(
                f"no cut in {corpus.cuts_path} has a transcript",
                "Put a .txt beside some clips, or add a transcribed source, and prepare the corpus again",
            )
        if not len(rows):
            self.notes.append("warning: no dev cut has a transcript, so there is no validation")
        limits_s = self._settings.durations.limits_s(_SHORTEST_S, LONGEST_TRANSCRIBED_S)
        rows = np.asarray(rows_within(corpus, rows, limits_s, split, self.notes))
        return corpus, rows, [corpus.text(row) or "" for row in rows.tolist()]

    def _dataset(self, split: Split, corpus: Corpus, rows: IntArray, texts: list[str]) -> AsrDataset:
        settings, config, seed = self._settings, self.encoder_config, self._settings.training.seed
        is_train, cache_bytes = split == "train", settings.training.cache_bytes
        speeds = SPEEDS if is_train and settings.speed_perturb else (1.0,)
        augment = settings.masks.over(self.preset.augment) if is_train else AugmentConfig(mask_prob=0)
        rule = PairRule(self._vocabulary.tokenizer, settings.heads, config, settings.max_dropped_share)
        pairs = rule.select(corpus, rows, texts, max(speeds), split, self.notes)
        utterances = Utterances(corpus, pairs.rows, seed, join=is_train, break_prob=_BREAK_PROB, mix_speakers=True)
        inputs = InputReader(corpus, pairs.rows, config.input_spec, cache_bytes, speeds, on_gpu_path=self._on_gpu_path)
        return AsrDataset(utterances, inputs, augment, config.input_dim, seed, pairs, rule, speeds)

    def _noise(self) -> NoiseSource | None:
        settings = self._settings
        musan_path = settings.training.manifest_dir / "musan_cuts.jsonl.gz"
        path = settings.noise_cuts or (musan_path if settings.enable_musan and musan_path.exists() else None)
        if settings.enable_musan and not path:
            self.notes.append(f"warning: --enable-musan is ignored, as there is no {musan_path}; see --noise-cuts")
        if not path:
            return None
        noise = NoiseSource(path, self.encoder_config.input_spec, settings.training.cache_bytes, self._on_gpu_path)
        self.notes.append(noise.note)
        return noise

    def build_model(self) -> EncoderModel:
        return AsrModel(self.encoder_config, self._settings.heads, self._vocabulary.tokenizer.vocab_size)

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
        return sums

    def metrics(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: sums[name] / sums["frames"] for name in self._loss_names if len(self._loss_names) > 1}

    def loss_over_guessing(self, sums: Mapping[str, float]) -> float:
        # Prefer CTC: the other heads' losses also fall by learning the language alone, without the audio.
        name = next(name for name in ("ctc_loss", "pruned_loss", "attention_loss") if name in self._loss_names)
        return sums[name] / max(sums["tokens"], 1) / self._entropy_nats


def _at_rate(config: EncoderConfig, rate_hz: int) -> EncoderConfig:
    return replace(config, output_downsampling_factor=max(1, int(config.input_spec.rate_hz / rate_hz)))
