"""Training one recogniser of a run, scoring it, and labelling with it."""

from dataclasses import dataclass
from pathlib import Path

from zipssl.data.mix_settings import MAIN, MixSettings
from zipssl.tools.pipeline.calls import call, call_once, parse_stage
from zipssl.tools.pipeline.corpus import Prepared
from zipssl.tools.pipeline.settings import PipelineSettings, optional, split
from zipssl.tools.stages import StageResult

_PSEUDO = "pseudo"
_LEAST_REAL_SHARE = 0.3  # Drawn by their hours, the real transcripts would vanish in the mix.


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
    """Each starts from the same encoder, so that a student does not inherit its teacher's weights."""

    settings: PipelineSettings
    corpus: Prepared
    encoder: str | None
    suffix: str  # of the folders
    _word_lm: str | None = None

    def train(self, name: str = "", labels: StageResult | None = None) -> Recogniser:
        settings = self.settings
        folder = settings.out / f"finetune{self.suffix}{name}"
        words = [*settings.training_words, *optional("--init", self.encoder)]
        if labels:
            training = call("finetune", *words, *settings.student_words, *self._mix(labels), "--exp-dir", folder)
        else:
            training = call("finetune", *words, "--exp-dir", folder, *settings.finetune_words)
        checkpoint = Path(training["checkpoint"])
        search = settings.search_words(self._lm(checkpoint))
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

    def _lm(self, checkpoint: Path) -> object:
        """A model of words serves every recogniser. One of tokens is built for each, as a student's may differ."""
        settings = self.settings
        if not settings.lm_text or self._word_lm:
            return self._word_lm or settings.lm
        texts = [*settings.lm_text, *[settings.manifest_dir] * bool(self.corpus.transcribed_hours)]
        words = [
            *texts,
            *split(settings.lm_flags),
            "--checkpoint",
            checkpoint,
            "--out",
            checkpoint.with_name("text.lm"),
        ]
        path = call_once(checkpoint.parent, "lm", *words)["lm"]
        self._word_lm = path if parse_stage("lm", words)["units"] == "words" else None
        return path
