"""Training one recogniser of a run, scoring it, and labelling with it."""

import math
from dataclasses import dataclass
from pathlib import Path

from zipssl.asr.scoring import error_to_minimise
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.search.token_table import MOST_TABLE_TOKENS, TABLE_BEAM_SIZE
from zipssl.config import parse
from zipssl.data.mix_settings import MAIN, MixSettings
from zipssl.tools.pipeline.averaging import write_average
from zipssl.tools.pipeline.calls import call, call_once, last_result, parse_stage
from zipssl.tools.pipeline.corpus import Prepared
from zipssl.tools.pipeline.settings import PipelineSettings, optional, round_suffix, split, take_flags
from zipssl.tools.stages import StageResult

_PSEUDO = "pseudo"
_LEAST_REAL_SHARE = 0.2  # Drawn by their hours, the real transcripts would vanish in the mix.
_COLLAPSED_LENGTH_SHARE = 0.5
_TOKEN_FLAGS = ("--tokens", "--vocab-size", "--byte-fallback")
# With any of these in --student-flags, a student cannot take its teacher's heads.
_NEW_START = ("init", "output_rate", "tokens", "vocab_size", "byte_fallback", "bpe_model", "lang_dir", "text_case")
_STUDENT_EPOCHS, _LEAST_STUDENT_HOURS = 2, 2.0


@dataclass(frozen=True)
class Recogniser:
    checkpoint: str
    training: StageResult
    search: list[str]  # flags, with the tuned weights of any language model
    scores: StageResult | None  # of `decode`
    labels: StageResult | None  # of the `pseudolabel` that it learnt from

    @property
    def dev(self) -> StageResult:
        assert self.scores
        return dict(self.scores["sets"]["dev"])

    @property
    def dev_errors(self) -> float:
        return error_to_minimise(self.dev["cer"], self.dev["mer"])

    @property
    def is_collapsed(self) -> bool:
        """Whether it writes far less than is said in dev."""
        if not (self.scores and "dev" in self.scores["sets"]):
            return False
        counts = self.dev["cer_details"]
        written = counts["reference_length"] - counts["deletions"] + counts["insertions"]
        return bool(written < _COLLAPSED_LENGTH_SHARE * counts["reference_length"])


def label(settings: PipelineSettings, name: str, teacher: str, *words: object) -> StageResult:
    out = settings.out / f"{_PSEUDO}{name}"
    paths = ["--manifest-dir", settings.manifest_dir, "--teacher", teacher, "--out", out]
    return call_once(out, "pseudolabel", *words, *split(settings.pseudolabel_flags), *paths)


def _first_name(round_number: int, labels: StageResult | None) -> str:
    return f"{round_suffix(round_number)}{'-teacher' * bool(labels)}"


def scores_by_round(settings: PipelineSettings, corpus: Prepared, labels: StageResult | None) -> list[StageResult]:
    """On dev, for each round of pretraining that has a recogniser, as it was last scored."""
    scores = []
    for number in range(1, corpus.rounds + 1):
        result = last_result(settings.out / f"finetune{_first_name(number, labels)}", "decode")
        if result and (dev := result["sets"].get("dev")):
            scores.append({"round": number, "wer": dev["wer"], "cer": dev["cer"]})
    return scores


def _searches_on_arrays(checkpoint: Path, words: list[str]) -> bool:
    # These import torch, which --help should not wait for.
    from zipssl.asr.record import AsrRecord
    from zipssl.asr.search.fusion import is_model_of_tokens
    from zipssl.checkpoint import load_checkpoint

    search = parse(SearchSettings, words, "zipssl decode", {})[0]
    if not search.lm or search.hotwords_file:
        return False
    record = AsrRecord.from_dict(load_checkpoint(checkpoint).task)
    is_ctc, tokenizer = search.choose_head(record.heads.names) == "ctc", record.tokenizer
    return is_ctc and tokenizer.vocab_size <= MOST_TABLE_TOKENS and is_model_of_tokens(search.lm, tokenizer)


@dataclass
class Recognisers:
    settings: PipelineSettings
    corpus: Prepared
    encoder: str | None
    _shared_lm: StageResult | None = None

    def first(self, round_number: int, labels: StageResult | None) -> Recogniser:
        """From the encoder of that round of pretraining, on the real transcripts and any of --teacher's."""
        own = self.settings.student_words if labels else self.settings.finetune_words
        return self._train(_first_name(round_number, labels), own, labels)

    def student(self, teacher: Recogniser, name: str, labels: StageResult) -> Recogniser:
        """It goes on from its teacher's weights, which takes a fraction of the time of a new start."""
        if (words := self._words_to_go_on()) is None:
            return self._train(name, self.settings.student_words, labels)
        given = parse_stage("finetune", words)
        if not (given["num_epochs"] or given["num_updates"]):
            hours = self.corpus.transcribed_hours + labels["kept"]["hours"]
            words += ["--num-epochs", str(max(_STUDENT_EPOCHS, math.ceil(_LEAST_STUDENT_HOURS / hours)))]
        student = self._train(name, [*words, "--init", teacher.checkpoint, "--keep-heads", "1"], labels)
        # A student grows sure of its teacher's misspellings, and then gains less from a language model than their mean.
        if student.is_collapsed or not (path := write_average(Path(teacher.checkpoint), Path(student.checkpoint))):
            return student
        average = self._scored(path, student.training, labels)
        return average if average.dev_errors < student.dev_errors and not average.is_collapsed else student

    def _words_to_go_on(self) -> list[str] | None:
        """A student's flags, without those that built its teacher's tokens. None if they ask for a new start."""
        inherited, own = take_flags(self.settings.finetune_words, *_TOKEN_FLAGS)[1], split(self.settings.student_flags)
        given, asked, usual = (parse_stage("finetune", words) for words in (inherited, own, []))
        if asked["keep_heads"] is False or any(asked[name] != usual[name] for name in _NEW_START):
            return None
        # A --config may hold them too.
        names = [flag[2:].replace("-", "_") for flag in _TOKEN_FLAGS]
        return None if any(given[name] != usual[name] for name in names) else [*inherited, *own]

    def _train(self, name: str, own: list[str], labels: StageResult | None) -> Recogniser:
        settings = self.settings
        words = [*settings.training_words, *optional("--init", self.encoder)]
        place = ["--exp-dir", settings.out / f"finetune{name}"]
        # The last flag wins, so a user's --exp-dir holds only for the model of the real transcripts.
        training = call("finetune", *words, *([*own, *self._mix(labels), *place] if labels else [*place, *own]))
        return self._scored(Path(training["checkpoint"]), training, labels)

    def _scored(self, checkpoint: Path, training: StageResult, labels: StageResult | None) -> Recogniser:
        settings, search = self.settings, self._search(checkpoint)
        if not self.corpus.can_score:
            return Recogniser(str(checkpoint), training, search, None, labels)
        given = {word.partition("=")[0].replace("_", "-") for word in search}
        tunes = self.corpus.can_tune and "--lm" in given and not given & {"--lm-scale", "--lm-bonus"}
        words = ["--manifest-dir", str(settings.manifest_dir), "--checkpoint", str(checkpoint), *search]
        scores = call_once(checkpoint.parent, "decode", *words, *["--tune-lm", "1"] * tunes)
        if tunes:
            search += ["--lm-scale", f"{scores['lm_scale']:g}", "--lm-bonus", f"{scores['lm_bonus']:g}"]
        return Recogniser(str(checkpoint), training, search, scores, labels)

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

    def _search(self, checkpoint: Path) -> list[str]:
        settings, path = self.settings, self.settings.lm
        if settings.lm_text:
            lm = self._shared_lm or self._build_lm(checkpoint)
            if lm["units"] == "words" or self._words_to_go_on() is not None:  # Else a student's tokens may differ.
                self._shared_lm = lm
            path = lm["lm"]
        is_quick = _searches_on_arrays(checkpoint, settings.search_words(path))
        return settings.search_words(path, TABLE_BEAM_SIZE if is_quick else None)

    def _build_lm(self, checkpoint: Path) -> StageResult:
        settings = self.settings
        texts = [*settings.lm_text, *[settings.manifest_dir] * bool(self.corpus.transcribed_hours)]
        paths = ["--checkpoint", checkpoint, "--out", checkpoint.with_name("text.lm")]
        return call_once(checkpoint.parent, "lm", *texts, *split(settings.lm_flags), *paths)
