"""Score a fine-tuned model on transcribed cuts."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from finetune.chunked import ChunkedDecoding, ChunkResult, describe_chunks
from finetune.settings import ModelSource
from zipssl.asr import scoring
from zipssl.asr.search.settings import SearchSettings
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.command import Command
from zipssl.config import option
from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.errors import UserError
from zipssl.files import write_json, write_text
from zipssl.messages import format_count, progress, warn
from zipssl.paths import MANIFEST_DIR

if TYPE_CHECKING:
    from finetune.references import References
    from zipssl.asr.loading import SavedModel
    from zipssl.asr.recognizer import Recognizer

FORMAT_VERSION = 1
_ERRORS_SHOWN = 5
_WORST_KEPT = 20


@dataclass(frozen=True)
class DecodeSettings:
    """Decode transcribed cuts, and report the word, character and mixed error rates with the aligned errors."""

    source: ModelSource = field(default_factory=ModelSource)
    manifest_dir: Path = option(MANIFEST_DIR, "its dev set and every test set are decoded")
    cuts: Path | None = option(None, "decode this cuts file instead")
    out: Path | None = option(None, "folder for the results (default: the checkpoint's)")
    max_duration: float | None = option(
        None, "padded seconds in a batch; it changes memory, never the text (default: 60, or to suit the GPU)", above=0
    )
    search: SearchSettings = field(default_factory=SearchSettings)
    tune_lm: bool = option(False, "first choose --lm-scale and --lm-bonus on the dev set of --manifest-dir", "search")
    word_times: Path | None = option(None, "a CTM file of the words, to measure their delay from", "streaming")

    def __post_init__(self) -> None:
        if self.tune_lm and not self.search.lm:
            raise UserError("--tune-lm needs a language model.", "Give --lm too; `zipssl lm` builds one.")


class SetResult(scoring.Scores):
    utterances: int
    untranscribed: int
    unreadable: int
    audio_seconds: float
    audio_seconds_per_second: float
    checkpoint: str
    weights: str  # a checksum
    trained_on: int  # at least this many of the cuts
    cuts: str
    head: str
    decoding_method: str
    lm: str | None
    lm_scale: float
    lm_bonus: float
    lm_tuned_on: str | None  # a cuts file
    hotwords_file: str | None
    errors_by_confidence: scoring.ErrorsByConfidence | None
    streaming: ChunkResult | None
    commonest_errors: dict[str, int]
    results_file: str
    errors_file: str


class DecodeResult(SetResult):
    """The first set's figures, which are dev's if it has transcripts, and every set's by its name."""

    sets: dict[str, SetResult]


@dataclass(order=True)
class ScoredCut:
    """A line of the results file."""

    id: str
    duration: float
    reference: str
    hypothesis: str

    def __post_init__(self) -> None:
        self.format_version = FORMAT_VERSION
        *edits, self.words = scoring.count_errors(self.reference.split(), self.hypothesis.split())
        self.errors, self.alignment = sum(edits), scoring.align(self.reference, self.hypothesis)


def run(settings: DecodeSettings) -> DecodeResult:
    from finetune.references import References, held_out_corpora
    from zipssl.asr.recognizer import Recognizer

    saved = settings.source.load()
    recognizer = Recognizer(saved, settings.search, max_duration_s=settings.max_duration)
    corpora = [Corpus.open(settings.cuts)] if settings.cuts else held_out_corpora(settings.manifest_dir)
    sets = [References(corpus, saved.record.normalisation) for corpus in corpora]
    for references in sets:
        recognizer.check_lm(references.texts, references.corpus.cuts_path)
    if settings.tune_lm:
        from finetune.lm_tuning import tune_lm

        tune_lm(recognizer, References(Corpus.of_split(settings.manifest_dir, "dev"), saved.record.normalisation))
    results = {references.name: _score_set(settings, saved, recognizer, references) for references in sets}
    return {**results[sets[0].name], "sets": results}


def _score_set(
    settings: DecodeSettings, saved: "SavedModel", recognizer: "Recognizer", references: "References"
) -> SetResult:
    corpus, rows, split = references.corpus, references.rows, references.name
    if seen := set(saved.record.trained_on).intersection(references.hashes()):
        overlap = f"at least {len(seen):,} of these {format_count(len(rows), 'cut')}"
        warn(f"{split}: {saved.name} was trained on {overlap}, so it scores too well")
    folder = settings.out or saved.results_dir
    search = recognizer.settings
    options = "-lm" * bool(search.lm) + "-hotwords" * bool(search.hotwords_file)
    options += f"-avg{settings.source.avg}" * (settings.source.avg > 1)
    chunked = ChunkedDecoding(saved, recognizer, references, settings.word_times)
    options += chunked.file_suffix
    stem = folder / "decode" / f"{saved.path.stem}-{split}-{recognizer.head}-{search.decoding_method}{options}"
    try:  # fail before decoding, which may take hours
        stem.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=stem.parent).close()
    except OSError as error:
        raise UserError(f"The results cannot be written to {folder} ({error.strerror}).", "Give --out DIR.") from error

    started = time.perf_counter()
    ahead_samples = 0 if recognizer.device.type == "cpu" else int(2 * recognizer.max_duration_s * SAMPLE_RATE)
    transcripts = chunked.transcripts(references.clips(ahead_samples))
    hypotheses, confidences = [], []
    for transcript in progress(transcripts, f"Decoding {split}", len(rows)):
        hypotheses.append(transcript.text)
        confidences += [word.confidence for word in transcript.words]
    elapsed_s, audio_s = time.perf_counter() - started, int(corpus.num_samples[rows].sum()) / SAMPLE_RATE

    durations_s = (corpus.num_samples[rows] / SAMPLE_RATE).tolist()
    scored = list(map(ScoredCut, map(corpus.cut_id, rows), durations_s, references.texts, hypotheses))
    by_confidence = scoring.errors_by_confidence((cut.alignment for cut in scored), confidences)
    scored.sort()
    errors = Counter(scoring.show_pair(said, heard) for cut in scored for said, heard in cut.alignment if said != heard)
    commonest = sorted(errors.items(), key=lambda item: (-item[1], item[0]))
    result: SetResult = {
        **scoring.score(references.texts, hypotheses),
        "utterances": len(rows),
        "untranscribed": len(corpus) - len(rows),
        "unreadable": len(references.unreadable),
        "audio_seconds": audio_s,
        "audio_seconds_per_second": audio_s / elapsed_s,
        "checkpoint": saved.name,
        "weights": saved.weights_checksum,
        "trained_on": len(seen),
        "cuts": str(corpus.cuts_path),
        "head": recognizer.head,
        "decoding_method": search.decoding_method,
        "lm": str(search.lm) if search.lm else None,
        "lm_scale": search.lm_scale,
        "lm_bonus": search.lm_bonus,
        "lm_tuned_on": str(cuts_path_of(settings.manifest_dir, "dev").absolute()) if settings.tune_lm else None,
        "hotwords_file": str(search.hotwords_file) if search.hotwords_file else None,
        "errors_by_confidence": by_confidence,
        "streaming": chunked.result(),
        "commonest_errors": dict(commonest[:_ERRORS_SHOWN]),
        "results_file": f"{stem}.jsonl",
        "errors_file": f"{stem}.errors.txt",
    }
    _write_results(result, scored, commonest)
    worst = [vars(cut) for cut in sorted(scored, key=lambda cut: -cut.errors)[:_WORST_KEPT] if cut.errors]
    write_json(folder / f"decode-{split}.json", {"format_version": FORMAT_VERSION, **result, "worst": worst})
    return result


def _write_results(result: SetResult, scored: list[ScoredCut], commonest: list[tuple[str, int]]) -> None:
    records = (json.dumps(vars(cut), ensure_ascii=False) + "\n" for cut in scored)
    write_text(Path(result["results_file"]), "".join(records))
    lines = [*_rate_lines(result), "", "Utterances, with errors as (said->heard):"]
    lines += [f"{cut.id}: {' '.join(scoring.show_pair(*pair) for pair in cut.alignment)}" for cut in scored]
    lines += ["", "Errors by count:", *(f"{count:7} {error}" for error, count in commonest)]
    write_text(Path(result["errors_file"]), "\n".join(lines) + "\n")


def _rate_lines(scores: scoring.Scores) -> Iterator[str]:
    rates = [("WER", scores["wer"], scores["wer_details"], "word")]
    rates += [("CER", scores["cer"], scores["cer_details"], "character")]
    if scores["mer_details"] != scores["wer_details"]:
        rates += [("MER", scores["mer"], scores["mer_details"], "mixed unit")]
    for name, rate, details, unit in rates:
        low, high = details["interval"]
        yield (
            f"{name} {rate:.1f}% (95% interval {low:.1f} to {high:.1f}): "
            f"{details['substitutions']} substituted, {details['deletions']} deleted, "
            f"{details['insertions']} inserted, of {format_count(details['reference_length'], unit)}"
        )


def describe(result: DecodeResult) -> str:
    headings = {name: f"== {name}\n" * (len(result["sets"]) > 1) for name in result["sets"]}
    return "\n\n".join(headings[name] + _describe_set(name, each) for name, each in result["sets"].items())


def _describe_set(name: str, result: SetResult) -> str:
    left_out = f"; {result['untranscribed']} without transcripts left out" if result["untranscribed"] else ""
    left_out += f"; {result['unreadable']} unreadable" if result["unreadable"] else ""
    count = format_count(result["utterances"], "utterance")
    lines = [*_rate_lines(result), f"{count} of {name}, {result['head']} head, {result['decoding_method']}{left_out}"]
    if tuned_on := result["lm_tuned_on"]:
        place = "this very set, so its score is too good" if tuned_on == result["cuts"] else "dev"
        lines.append(f"--lm-scale {result['lm_scale']:g} --lm-bonus {result['lm_bonus']:g}, tuned on {place}")
    if (wrong := result["errors_by_confidence"]) and result["mer"]:
        fifth, rest = wrong["least_confident_fifth"], wrong["rest"]
        lines.append(f"Wrong words: {fifth:.1f}% of the least confident fifth, and {rest:.1f}% of the rest")
    lines += describe_chunks(result["streaming"])
    if commonest := result["commonest_errors"]:
        lines.append("Commonest errors: " + ", ".join(f"{error} x{count}" for error, count in commonest.items()))
    return "\n".join([*lines, f"Aligned errors: {result['errors_file']}"])


COMMAND = Command(DecodeSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
