"""Score a fine-tuned model on transcribed cuts."""

import json
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.source import ModelSource
from zipssl.asr.search.settings import SearchSettings
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.command import Command
from zipssl.config import option
from zipssl.errors import UserError
from zipssl.files import write_json, write_text
from zipssl.messages import progress, warn
from zipssl.paths import MANIFEST_DIR

if TYPE_CHECKING:
    from zipssl.data.corpus import Corpus

FORMAT_VERSION = 1
_ERRORS_SHOWN = 5
_WORST_KEPT = 20


@dataclass(frozen=True)
class DecodeSettings:
    """Decode transcribed cuts, and report the word, character and mixed error rates with the aligned errors."""

    source: ModelSource = field(default_factory=ModelSource)
    manifest_dir: Path = option(MANIFEST_DIR, "its dev cuts are decoded")
    cuts: Path | None = option(None, "decode this cuts file instead")
    out: Path | None = option(None, "folder for the results (default: the checkpoint's)")
    max_duration: float | None = option(
        None, "padded seconds in a batch; it changes memory, never the text (default: 60, or to suit the GPU)", above=0
    )
    search: SearchSettings = field(default_factory=SearchSettings)


def run(settings: DecodeSettings) -> dict[str, Any]:
    from finetune.references import References
    from zipssl.asr import scoring
    from zipssl.asr.loading import load_model
    from zipssl.asr.recognizer import Recognizer
    from zipssl.asr.record import cut_marks
    from zipssl.data.corpus import Corpus

    saved = load_model(settings.source.checkpoint, settings.source.avg)
    recognizer = Recognizer(saved, settings.search, max_duration_s=settings.max_duration)
    corpus = Corpus.open(settings.cuts) if settings.cuts else Corpus.of_split(settings.manifest_dir, "dev")
    references = References(corpus, saved.normalisation)
    rows = references.rows
    if seen := saved.trained_on.intersection(cut_marks(corpus, rows)):
        warn(f"{saved.path} was trained on at least {len(seen)} of these {len(rows)} cuts, so the scores flatter it")
    folder, split = settings.out or saved.path.parent, _split_name(corpus.cuts_path)
    stem = folder / "decode" / _results_name(settings, saved.path, split, recognizer.head)
    _check_writable(stem.parent)

    started = time.perf_counter()
    ahead_samples = 0 if recognizer.device.type == "cpu" else int(2 * recognizer.max_duration_s * SAMPLE_RATE)
    transcripts = recognizer.recognize_all([clip] for clip in references.clips(ahead_samples))
    hypotheses = [transcript.text for transcript in progress(transcripts, "Decoding", len(rows))]
    elapsed_s, audio_s = time.perf_counter() - started, int(corpus.num_samples[rows].sum()) / SAMPLE_RATE

    records = [_record(corpus, *utterance) for utterance in zip(rows, references.texts, hypotheses, strict=True)]
    records.sort(key=lambda record: record["id"])
    commonest = scoring.commonest_errors([record["alignment"] for record in records])
    result = {
        **scoring.score(references.texts, hypotheses),
        "utterances": len(rows),
        "untranscribed": len(corpus) - len(rows),
        "unreadable": len(references.unreadable),
        "audio_seconds": audio_s,
        "audio_seconds_per_second": audio_s / elapsed_s,
        "checkpoint": str(saved.path),
        "cuts": str(corpus.cuts_path),
        "head": recognizer.head,
        "decoding_method": settings.search.decoding_method,
        "commonest_errors": dict(commonest[:_ERRORS_SHOWN]),
        "results_file": f"{stem}.jsonl",
        "errors_file": f"{stem}.errors.txt",
    }
    _write_results(result, records, commonest)
    worst = sorted((each for each in records if each["errors"]), key=lambda each: -each["errors"])[:_WORST_KEPT]
    write_json(folder / f"decode-{split}.json", {"format_version": FORMAT_VERSION, **result, "worst": worst})
    return result


def _check_writable(folder: Path) -> None:
    """Fail before the work, not after it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"The results cannot be written to {folder} ({error.strerror}).", "Give --out DIR.") from error


def _split_name(cuts_path: Path) -> str:
    return cuts_path.name.removesuffix(".gz").removesuffix(".jsonl").removesuffix(".json").removeprefix("cuts_")


def _results_name(settings: DecodeSettings, checkpoint: Path, split: str, head: str) -> str:
    parts = [checkpoint.stem, split, head, settings.search.decoding_method]
    parts += ["lm"] if settings.search.lm else []
    parts += [f"avg{settings.source.avg}"] if settings.source.avg > 1 else []
    return "-".join(parts)


def _record(corpus: "Corpus", row: int, reference: str, hypothesis: str) -> dict[str, Any]:
    from zipssl.asr import scoring

    *edits, words = scoring.count_errors(reference.split(), hypothesis.split())
    return {
        "format_version": FORMAT_VERSION,
        "id": corpus.cut_id(row),
        "duration": int(corpus.num_samples[row]) / SAMPLE_RATE,
        "reference": reference,
        "hypothesis": hypothesis,
        "errors": sum(edits),
        "words": words,
        "alignment": scoring.align(reference, hypothesis),
    }


def _write_results(result: dict[str, Any], records: list[dict[str, Any]], commonest: list[tuple[str, int]]) -> None:
    from zipssl.asr.scoring import show_pair

    write_text(Path(result["results_file"]), "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))
    lines = [*_rate_lines(result), "", "Utterances, with errors as (said->heard):"]
    lines += [f"{each['id']}: {' '.join(show_pair(*pair) for pair in each['alignment'])}" for each in records]
    lines += ["", "Errors by count:", *(f"{count:7} {error}" for error, count in commonest)]
    write_text(Path(result["errors_file"]), "\n".join(lines) + "\n")


def _rate_lines(result: dict[str, Any]) -> Iterator[str]:
    for name, units in (("wer", "words"), ("cer", "characters"), ("mer", "words and CJK characters")):
        details = result[f"{name}_details"]
        if name != "mer" or details != result["wer_details"]:
            low, high = details["interval"]
            yield (
                f"{name.upper()} {result[name]:.1f}% (95% interval {low:.1f} to {high:.1f}): "
                f"{details['substitutions']} substituted, {details['deletions']} deleted, "
                f"{details['insertions']} inserted, of {details['reference_length']} {units}"
            )


def describe(result: dict[str, Any]) -> str:
    left_out = f"; {result['untranscribed']} without transcripts left out" if result["untranscribed"] else ""
    left_out += f"; {result['unreadable']} unreadable" if result["unreadable"] else ""
    lines = list(_rate_lines(result))
    lines.append(f"{result['utterances']} utterances, {result['head']} head, {result['decoding_method']}{left_out}")
    if commonest := result["commonest_errors"]:
        lines.append("Commonest errors: " + ", ".join(f"{error} x{count}" for error, count in commonest.items()))
    return "\n".join([*lines, f"Aligned errors: {result['errors_file']}"])


COMMAND = Command(DecodeSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
