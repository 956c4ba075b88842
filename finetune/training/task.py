"""Speech recognition, as a task for the training loop."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.heads.transducer import choose_recursion
from finetune.model import AsrModel
from finetune.record import cut_marks, task_record
from finetune.settings import MAX_DROPPED_SHARE, FinetuneSettings
from finetune.training.examples import Examples
from finetune.training.noise import Noise
from finetune.training.pairs import SPEEDS, PairRule
from finetune.training.recipes import PRESETS, Preset
from finetune.training.vocabulary import Vocabulary
from manifests.corpus import Corpus
from manifests.inputs import Inputs
from manifests.utterances import Utterances, hours_of, rows_within
from zipcore.augmentation import make_inputs
from zipcore.devices import upload
from zipcore.entropy import entropy_nats
from zipcore.errors import UserError
from zipcore.limits import LONGEST_TRANSCRIBED_S
from zipcore.masking import Corruption
from zipcore.pretrained import read_encoder
from zipcore.rates import FRAME_RATE_HZ, SAMPLE_RATE
from zipcore.settings import flag
from zipcore.training.first_weights import give_first_weights
from zipcore.training.hardware import takes_gpu_path
from zipcore.training.order import Integers, epoch_duration_s
from zipcore.training.planner import Draws
from zipcore.training.sizes import choose_encoder, encoder_identity, kept_preset
from zipcore.training.task import Batch, Split, Step
from zipcore.waveforms import count_output_frames

_BREAK_PROB, _PAUSE_PROB = 0.4, 0.2
_REMEMBERED_CUTS = 20_000  # of more, a random sample still shows any large overlap
_HEAD_SHAPES = ("_dim", "_layers", "_heads", "context_size", "use_ctc", "use_transducer", "use_attention_decoder")


class FinetuneTask:
    stage = "finetune"
    frame_name = "encoder frames"

    def __init__(self, settings: FinetuneSettings, resumed: Mapping[str, Any] | None) -> None:
        self._settings, training, heads = settings, settings.training, settings.heads
        self.notes: list[str] = []
        self._on_gpu_path = takes_gpu_path(training)
        if heads.use_transducer:
            choose_recursion(heads.transducer_backend)  # refuses now, rather than on every rank
        self._init = read_encoder(training.init) if training.init and not resumed else None
        corpus, rows, raw_texts = self._transcribed("train")
        hours = hours_of(corpus, rows)
        config, name, choice = choose_encoder(settings.encoder, training.model, hours, resumed, self._init)
        self.preset: Preset = kept_preset(PRESETS[name], resumed)
        self._vocabulary = vocabulary = Vocabulary(settings.text, raw_texts, resumed)
        rate_hz = settings.output_rate or self._default_rate_hz(corpus, rows)
        self.encoder_config = replace(config, output_downsampling_factor=FRAME_RATE_HZ // rate_hz)
        self.notes += [choice, f"{vocabulary.note}; heads: {', '.join(heads.names)}, at {rate_hz} Hz"]

        speeds = SPEEDS if settings.speed_perturb else (1.0,)
        train = self._examples(
            "train", corpus, rows, vocabulary.texts, speeds, settings.masks.over(self.preset.corruption)
        )
        dev_corpus, dev_rows, dev_texts = self._transcribed("dev")
        dev_texts = [vocabulary.normalisation(text) for text in dev_texts]
        dev = self._examples("dev", dev_corpus, dev_rows, dev_texts, (1.0,), Corruption(mask_prob=0))
        self._splits = {"train": replace(train, noise=self._noise(), pause_prob=_PAUSE_PROB), "dev": dev}
        self.notes += [
            f"data: {hours_of(corpus, train.pairs.rows):.4g} h in {len(train.pairs.rows):,} cuts",
            train.inputs.note,
        ]
        self._warn_of_unknown_tokens(train.pairs.tokens)

        is_pretrained = bool(resumed["training"]["identity"]["--init"] if resumed else training.init)
        recipe = self.preset.recipe(epoch_duration_s(train), is_pretrained)
        loss_warmup_updates = recipe.loss_warmup_updates if heads.use_transducer else 0
        self.recipe = replace(
            recipe,
            hold_updates=settings.freeze_encoder_updates,
            encoder_lr_scale=settings.encoder_lr_scale or recipe.encoder_lr_scale,
            loss_warmup_updates=loss_warmup_updates,
        )
        self._loss_names = tuple(heads.loss_weights())
        self.sum_names: tuple[str, ...] = ("loss", "frames", "tokens", *self._loss_names)
        self.frames_per_s = float(rate_hz)
        typical_s = float(np.quantile(train.lengths(0, np.arange(train.count(0))), 0.9)) / SAMPLE_RATE
        self.record = task_record(heads, vocabulary.tokenizer, vocabulary.normalisation, typical_s)
        self.record["trained_on"] = cut_marks(corpus, train.pairs.rows)[:_REMEMBERED_CUTS]
        self.identity = {
            "cuts": corpus.fingerprint,
            "cuts in use": len(train.pairs.rows),
            "--speed-perturb": settings.speed_perturb,
            "--output-rate": rate_hz,
            **vocabulary.identity,
            **{flag(name): value for name, value in asdict(heads).items() if name.endswith(_HEAD_SHAPES)},
            **encoder_identity(self.encoder_config),
        }
        self._entropy_nats = max(entropy_nats(np.bincount(train.pairs.tokens)), 0.1)

    def _default_rate_hz(self, corpus: Corpus, rows: Integers) -> int:
        tokenizer, texts = self._vocabulary.tokenizer, self._vocabulary.texts
        if tokenizer.is_subword:
            return 25
        if not self.preset.prefers_25_hz:
            return 50
        rule = PairRule(tokenizer, self._settings.heads, 2, MAX_DROPPED_SHARE)
        return 25 if rule.dropped_share(corpus, rows, texts) <= MAX_DROPPED_SHARE else 50

    def _transcribed(self, split: Split) -> tuple[Corpus, Integers, list[str]]:
        corpus = Corpus.of_split(self._settings.training.manifest_dir, split)
        rows = np.flatnonzero(corpus.has_text)
        if not len(rows) and split == "train":
            raise UserError(
                f"no cut in {corpus.cuts_path} has a transcript",
                "Put a .txt beside some clips, or add a transcribed source, and prepare the corpus again",
            )
        if not len(rows):
            self.notes.append("warning: no dev cut has a transcript, so there is no validation")
        rows = np.asarray(
            rows_within(corpus, rows, self._settings.durations.limits_s(LONGEST_TRANSCRIBED_S), split, self.notes)
        )
        return corpus, rows, [corpus.text(row) or "" for row in rows.tolist()]

    def _examples(
        self,
        split: Split,
        corpus: Corpus,
        rows: Integers,
        texts: list[str],
        speeds: tuple[float, ...],
        corruption: Corruption,
    ) -> Examples:
        settings, config, seed = self._settings, self.encoder_config, self._settings.training.seed
        tokenizer = self._vocabulary.tokenizer
        rule = PairRule(tokenizer, settings.heads, config.output_downsampling_factor, settings.max_dropped_share)
        pairs = rule.select(corpus, rows, texts, max(speeds), split, self.notes)
        utterances = Utterances(
            corpus, pairs.rows, seed, join=split == "train", break_prob=_BREAK_PROB, mix_speakers=True
        )
        inputs = Inputs(
            corpus, pairs.rows, config, settings.training.cache_bytes, speeds, on_gpu_path=self._on_gpu_path
        )
        return Examples(pairs, rule, utterances, inputs, speeds, corruption, None, seed)

    def _noise(self) -> Noise | None:
        settings = self._settings
        musan_path = settings.training.manifest_dir / "musan_cuts.jsonl.gz"
        path = settings.noise_cuts or (musan_path if settings.enable_musan and musan_path.exists() else None)
        if settings.enable_musan and not path:
            self.notes.append(f"warning: --enable-musan is ignored, as there is no {musan_path}; see --noise-cuts")
        if not path:
            return None
        noise = Noise(path, self.encoder_config, settings.training.cache_bytes, self._on_gpu_path)
        self.notes.append(noise.note)
        return noise

    def _warn_of_unknown_tokens(self, tokens: Any) -> None:
        unknown = int((tokens == self._vocabulary.tokenizer.unknown_id).sum())
        if unknown:
            self.notes.append(
                f"warning: {unknown / len(tokens):.1%} of the tokens are <unk>; check the tokens and --text-case"
            )

    def items(self, split: Split) -> Examples:
        return self._splits[split]

    def heaviest_items(self) -> list[Integers]:
        """The longest, the wordiest, and those with the most tokens a second."""
        train = self._splits["train"]
        items = np.arange(train.count(0))
        rows, owners = train.utterances.members(0, items)
        tokens = np.bincount(owners, np.diff(train.pairs.offsets)[np.searchsorted(train.pairs.rows, rows)])
        lengths = train.lengths(0, items)
        return [np.argsort(cost)[-2:] for cost in (lengths, tokens, tokens / lengths)]

    def build_model(self) -> nn.Module:
        return AsrModel(self.encoder_config, self._settings.heads, self._vocabulary.tokenizer.vocab_size)

    def initialise(self, model: nn.Module) -> None:
        saved = self._init.checkpoint["task"] if self._init and self._init.checkpoint else {}
        same_tokens = saved.get("tokenizer") == self.record["tokenizer"]
        give_first_weights(model, self._init, same_tokens, self._splits["train"].inputs.sample_fbank)
        self._init = None

    def load(self, split: Split, draws: Draws) -> Batch:
        return self._splits[split].load(draws)

    def join(self, batches: Sequence[Batch]) -> Batch:
        return Batch.joined(batches)

    def losses(self, model: nn.Module, tensors: Mapping[str, Tensor], step: Step) -> dict[str, Tensor]:
        assert isinstance(model, AsrModel)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not step.hold_encoder):
            frames, _, _ = model.encoder(
                make_inputs(tensors, self.encoder_config),
                tensors["input_lengths"],
                frame_mask=tensors["frame_mask"],
                channel_mask=tensors.get("channel_mask"),
                regularisation=step.regularisation,
            )
        lengths = count_output_frames(self.encoder_config, tensors["input_lengths"])
        tokens, token_lengths = tensors["tokens"], tensors["token_lengths"]
        sums = model.losses(
            frames, lengths, tokens, token_lengths, warmup=step.loss_warmup, regularisation=step.regularisation
        )
        sums["frames"], sums["tokens"] = upload(torch.stack([lengths.sum(), token_lengths.sum()]), frames.device)
        return sums

    def figures(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: sums[name] / sums["frames"] for name in self._loss_names if len(self._loss_names) > 1}

    def loss_over_guessing(self, sums: Mapping[str, float]) -> float:
        # CTC first: the other heads can learn the language without hearing anything.
        name = next(name for name in ("ctc_loss", "pruned_loss", "attention_loss") if name in self._loss_names)
        return sums[name] / max(sums["tokens"], 1) / self._entropy_nats
