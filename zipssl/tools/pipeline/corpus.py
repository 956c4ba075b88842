"""Preparing the corpus of a run, and what the rest of the run needs to know of it."""

import json
from dataclasses import dataclass
from pathlib import Path

from zipssl.data.corpus import Corpus, cuts_path_of, find_test_sets
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.files import check_version, write_json
from zipssl.messages import say
from zipssl.paths import CHECKPOINTS_NAME, split_named_source
from zipssl.tools import stages
from zipssl.tools.pipeline.calls import parse_stage
from zipssl.tools.pipeline.settings import PipelineSettings, optional, split, take_flags
from zipssl.tools.stages import StageResult
from zipssl.urls import as_path

_FORMAT_VERSION = 1
# Saved with a run, so that one from a release that lacked them goes on as it began.
_RECIPE = {"rounds": 2, "clusters_recogniser": True, "self_training_rounds": 3}


@dataclass(frozen=True)
class Prepared:
    summary: StageResult  # of `prepare`
    rounds: int  # of pretraining
    clusters_recogniser: bool  # a later round takes its labels from the fine-tuned encoder
    self_training_rounds: int  # at most
    can_tune: bool  # dev has references
    can_score: bool  # dev or a test set has

    @property
    def transcribed_hours(self) -> float:
        return float(self.summary["train"]["transcribed_hours"])


def prepare(settings: PipelineSettings) -> Prepared:
    record, folder = _record(settings), settings.manifest_dir
    summary, train = record["corpus"], record["corpus"]["train"]
    can_tune = _has_references(cuts_path_of(folder, "dev"))
    can_score = can_tune or any(map(_has_references, find_test_sets(folder).values()))
    is_mostly_untranscribed = train["hours"] >= 2 * train["transcribed_hours"]
    clusters_recogniser = bool(record.get("clusters_recogniser") and (train["transcribed_cuts"] or settings.teacher))
    pretraining_rounds = settings.rounds
    if pretraining_rounds is None:
        pays = train["transcribed_cuts"] and is_mostly_untranscribed and not _names_own_files(settings)
        pretraining_rounds = record.get("rounds", 1) if pays else 1
    rounds = settings.self_training_rounds
    if rounds is None:
        pays = can_tune and is_mostly_untranscribed and not settings.teacher
        rounds = record.get("self_training_rounds", 0) if pays else 0
    elif rounds and train["cuts"] == train["transcribed_cuts"]:
        raise UserError("self-training needs untranscribed audio", "Add some, or drop --self-training-rounds")
    elif rounds and not can_tune:
        raise UserError("self-training needs transcripts in dev, to know when to stop", "Give some with --dev")
    if not (train["transcribed_cuts"] or settings.teacher or pretraining_rounds):
        raise UserError("with --rounds 0 and no transcripts, there is nothing to train", "Give --teacher")
    return Prepared(summary, pretraining_rounds, clusters_recogniser, rounds, can_tune, can_score)


def _names_own_files(settings: PipelineSettings) -> bool:
    """A second round would share such a folder with the first, or replace such labels or weights."""
    words = {
        "kmeans": settings.kmeans_words("x"),
        "pretrain": settings.pretrain_words,
        "finetune": settings.student_words,
    }
    given = [parse_stage(stage, each) for stage, each in words.items()]
    usual = [parse_stage(stage, []) for stage in words]
    return bool(take_flags(split(settings.kmeans_flags), "--teacher")[0].teacher) or any(
        own.get(name) != default.get(name)
        for own, default in zip(given, usual, strict=True)
        for name in ("init", "exp_dir", "label_dir")
    )


def _record(settings: PipelineSettings) -> StageResult:
    """The cuts are kept once training has begun. Made again without a lost file, they would prevent a resume."""
    record_path, manifest_dir = settings.out / "run.json", settings.manifest_dir
    words = [str(path.resolve()) for path in settings.source]
    words += [word for path in settings.dev for word in ("--dev", str(path.resolve()))]
    words += [word for source in settings.test for word in ("--test", _absolute_test_source(source))]
    words += [*optional("--recipe", settings.recipe), *split(settings.prepare_flags)]
    has_begun = any(any(settings.out.glob(f"*/{name}")) for name in (CHECKPOINTS_NAME, "shards/0*.jsonl"))
    if record_path.exists() and manifest_dir.exists() and has_begun:
        record = dict(json.loads(record_path.read_bytes()))
        check_version(record.get("format_version"), _FORMAT_VERSION, record_path)
        if record["prepare"] == words:
            say(f"keeping the cuts in {manifest_dir}, as training has begun; for a changed corpus, give another --out")
            return record
    corpus = stages.run_stage("prepare", [*words, "--manifest-dir", manifest_dir])
    record = {"format_version": _FORMAT_VERSION, "prepare": words, "corpus": corpus}
    write_json(record_path, record := record | _RECIPE)
    return record


def _absolute_test_source(word: str) -> str:
    """So that a repeat from another folder is known as the same."""
    name, source = split_named_source(word)
    path = str(as_path(source).resolve()) if source else ""
    return path if name is None else f"{name}={path}"


def _has_references(cuts_path: Path) -> bool:
    if not (cuts_path.exists() and any(TextFile(cuts_path).lines())):
        return False
    corpus = Corpus.open(cuts_path)
    return any(not corpus.cut(row).model_labelled for row in corpus.has_text.nonzero()[0].tolist())
