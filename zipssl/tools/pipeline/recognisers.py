"""Training one recogniser of a run, scoring it, and labelling with it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from zipssl.asr.search.token_table import TABLE_BEAM_SIZE
from zipssl.data.mix_settings import MAIN, MixSettings
from zipssl.tools.lm import LmResult, suits_wide_beam
from zipssl.tools.pipeline.calls import call, call_once, parse_stage
from zipssl.tools.pipeline.corpus import Prepared
from zipssl.tools.pipeline.settings import PipelineSettings, optional, round_suffix, split
from zipssl.tools.stages import StageResult

_PSEUDO = "pseudo"
_LEAST_REAL_SHARE = 0.2  # Drawn by their hours, the real transcripts would vanish in the mix.
_STUDENT_EPOCHS, _LEAST_STUDENT_HOURS = 2, 2.0


@dataclass(frozen=True)
class Recogniser:
    training: StageResult
    search: list[str]  # flags, with the tuned weights of any language model
    scores: StageResult | None  # of `decode`
    labels: StageResult | None  # of the `pseudolabel` that it learnt from

    @property
    def checkpoint(self) -> str:
        return str(self.training["checkpoint"])


def label(settings: PipelineSettings, name: str, teacher: str, *words: object) -> StageResult:
    out = settings.out / f"{_PSEUDO}{name}"
    paths = ["--manifest-dir", settings.manifest_dir, "--teacher", teacher, "--out", out]
    return call_once(out, "pseudolabel", *words, *split(settings.pseudolabel_flags), *paths)


@dataclass
class Recognisers:
    settings: PipelineSettings
    corpus: Prepared
    _shared_lm: StageResult | None = None

    def finetune(self, round_number: int, encoder: str | None, labels: StageResult | None) -> StageResult:
        """The encoder of that round of pretraining, on the real transcripts and any of --teacher's."""
        settings = self.settings
        folder = settings.out / f"finetune{round_suffix(round_number)}{'-teacher' * bool(labels)}"
        own = [*settings.student_words, *self._mix(labels)] if labels else settings.finetune_words
        return call("finetune", *settings.training_words, *optional("--init", encoder), "--exp-dir", folder, *own)

    def train_on(self, teacher: Recogniser, name: str, labels: StageResult) -> StageResult:
        """A student goes on from its teacher's weights, which takes a fraction of the time of a new start."""
        settings, given = self.settings, parse_stage("finetune", self.settings.student_words)
        start = ["--init", teacher.checkpoint]
        if not self._builds_tokens:
            start += ["--keep-heads", "1"]
        if not (given["num_epochs"] or given["num_updates"]):
            hours = self.corpus.transcribed_hours + labels["kept"]["hours"]
            start += ["--num-epochs", str(max(_STUDENT_EPOCHS, math.ceil(_LEAST_STUDENT_HOURS / hours)))]
        words = [*settings.training_words, *settings.finetune_words, *start, *split(settings.student_flags)]
        return call("finetune", *words, *self._mix(labels), "--exp-dir", settings.out / f"finetune{name}")

    def score(self, training: StageResult, labels: StageResult | None) -> Recogniser:
        settings = self.settings
        checkpoint = Path(training["checkpoint"])
        search = self._search(checkpoint)
        if not self.corpus.can_score:
            return Recogniser(training, search, None, labels)
        given = {word.partition("=")[0].replace("_", "-") for word in search}
        tunes = self.corpus.can_tune and "--lm" in given and not given & {"--lm-scale", "--lm-bonus"}
        words = ["--manifest-dir", str(settings.manifest_dir), "--checkpoint", str(checkpoint), *search]
        scores = call_once(checkpoint.parent, "decode", *words, *["--tune-lm", "1"] * tunes)
        if tunes:
            search += ["--lm-scale", f"{scores['lm_scale']:g}", "--lm-bonus", f"{scores['lm_bonus']:g}"]
        return Recogniser(training, search, scores, labels)

    def _mix(self, labels: StageResult) -> list[str]:
        """A mix of the user's own that has no weights is left to go by hours."""
        words, real_hours = ["--corpus", f"{_PSEUDO}={labels['manifest_dir']}"], self.corpus.transcribed_hours
        given = parse_stage("finetune", self.settings.student_words)
        weights = MixSettings(corpus_weight=given["corpus_weight"]).weights
        has_own_rule = not weights and (given["corpus"] or given["mix_temperature"])
        if not real_hours or has_own_rule or _PSEUDO in weights or given["mix_by"] != "corpus":
            return words
        share = max(_LEAST_REAL_SHARE, real_hours / (real_hours + labels["kept"]["hours"]))
        added = {_PSEUDO: sum(weights.values()) * (1 - share) / share} if weights else {MAIN: share, _PSEUDO: 1 - share}
        return words + [word for name, weight in added.items() for word in ("--corpus-weight", f"{name}={weight:.3g}")]

    @property
    def _builds_tokens(self) -> bool:
        given = parse_stage("finetune", self.settings.student_words)
        return bool(given["tokens"] != "auto" or given["vocab_size"] or given["byte_fallback"])

    def _search(self, checkpoint: Path) -> list[str]:
        settings = self.settings
        if not settings.lm_text:
            return settings.search_words(settings.lm)
        lm = self._shared_lm or self._build_lm(checkpoint)
        # A student's tokens are its teacher's, unless the user's flags make others.
        if lm["units"] == "words" or not (self._builds_tokens or settings.student_flags):
            self._shared_lm = lm
        given = parse_stage("decode", settings.search_words(lm["lm"]))
        is_ctc = given["head"] == "ctc" or not parse_stage("finetune", settings.student_words)["use_transducer"]
        is_quick = is_ctc and suits_wide_beam(cast(LmResult, lm)) and not given["hotwords_file"]
        return settings.search_words(lm["lm"], TABLE_BEAM_SIZE if is_quick else None)

    def _build_lm(self, checkpoint: Path) -> StageResult:
        settings = self.settings
        texts = [*settings.lm_text, *[settings.manifest_dir] * bool(self.corpus.transcribed_hours)]
        paths = ["--checkpoint", checkpoint, "--out", checkpoint.with_name("text.lm")]
        return call_once(checkpoint.parent, "lm", *texts, *split(settings.lm_flags), *paths)
