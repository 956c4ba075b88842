"""Export a fine-tuned model to ONNX, for sherpa-onnx, and as a folder to publish."""

import importlib.util
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from finetune.settings import ModelSource, PublishSettings
from zipssl.asr.config import Head
from zipssl.asr.onnx.plan import CTC, SUFFIXES, TOKENS_FILE, TRANSDUCER, VOCAB_FILE, plan_export, token_table
from zipssl.command import Command
from zipssl.config import option
from zipssl.errors import UserError
from zipssl.files import PARTIAL_SUFFIX
from zipssl.messages import format_bytes, format_count, say, warn
from zipssl.models.chunking import UNLIMITED, Chunking

if TYPE_CHECKING:
    from zipssl.asr.loading import SavedModel
    from zipssl.models.encoder import Encoder

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_GRAPH_FILES = [graph + suffix for graph in (*CTC.graphs, *TRANSDUCER.graphs) for suffix in SUFFIXES.values()]


@dataclass(frozen=True)
class ExportSettings:
    """Write fp32 and int8 ONNX files and tokens.txt for each head that sherpa-onnx can run, and check them."""

    source: ModelSource = field(default_factory=ModelSource)
    out: Path = option(Path("exp/export"), "folder for the files")
    cuts: Path | None = option(None, "transcribed cuts on which to measure each export's WER and speed in sherpa-onnx")
    chunk_size: int | None = option(
        None, "of a causal model, in 20 ms frames; -1 exports it for whole utterances (default: its first)", "streaming"
    )
    left_context_frames: int | None = option(None, "frames seen before a chunk (default: its first)", "streaming")
    publishing: PublishSettings = field(default_factory=PublishSettings)


class StreamingExport(TypedDict):
    chunk_size: int
    left_context_frames: int
    description: str
    tail_padding_seconds: float


class ExportResult(TypedDict):
    checkpoint: str
    out: str
    files: dict[str, int]  # sizes in bytes
    loaders: dict[Head, str]
    streaming: StreamingExport | None  # If so, the loaders are OnlineRecognizer's.
    differences: dict[str, float]  # by file
    sherpa_onnx: dict[Head, dict[str, dict[str, float]]] | None  # then by precision
    warnings: list[str]


def run(settings: ExportSettings) -> ExportResult:
    if not settings.publishing.publish:
        return _write_onnx(settings, settings.source.load())

    if not settings.publishing.onnx and (settings.chunk_size or settings.left_context_frames):
        raise UserError("The chunk size and left context are those of the ONNX files.", "Drop them, or give --onnx 1.")

    from finetune.publish import Publisher

    publisher = Publisher(settings.source, settings.publishing, settings.out, settings.cuts)
    if settings.publishing.onnx and publisher.recogniser:
        result = _write_onnx(settings, publisher.recogniser)
    else:
        result = ExportResult(
            checkpoint=publisher.name,
            out=str(settings.out),
            files={},
            loaders={},
            streaming=None,
            differences={},
            sherpa_onnx=None,
            warnings=[],
        )
    streaming = result["streaming"]
    result["files"] |= publisher.write(result["sherpa_onnx"], streaming["description"] if streaming else None)
    return result


def _write_onnx(settings: ExportSettings, saved: "SavedModel") -> ExportResult:
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        raise UserError(f"Exporting needs {', '.join(missing)}.", f"Run `pip install {' '.join(missing)}`.")

    from finetune.references import References
    from zipssl.asr.onnx import check, graphs, vocab
    from zipssl.data.corpus import Corpus

    has_sherpa = importlib.util.find_spec("sherpa_onnx") is not None
    if settings.cuts and not has_sherpa:
        raise UserError("--cuts measures the files in sherpa-onnx, which is absent.", "Run `pip install sherpa-onnx`.")
    chunking, streaming = _choose_streaming(saved.model.encoder, settings)
    bundles, notes = plan_export(saved.model.encoder.config, saved.model.heads.names, chunking)
    references = References(Corpus.open(settings.cuts), saved.record.normalisation) if settings.cuts else None
    clips, texts = (references.clips, references.texts) if references else (check.probe_clips, [])

    settings.out.mkdir(parents=True, exist_ok=True)
    # Files are moved into place only after every check has passed, so a failure leaves an earlier export intact.
    with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".export-", settings.out) as name:
        staging = Path(name)
        say(f"Exporting {' and '.join(f'the {bundle.head} head' for bundle in bundles)}; this can take minutes")
        graphs.write_graphs(saved.model, bundles, staging)
        (staging / TOKENS_FILE).write_text(token_table(saved.record.tokenizer.symbols), encoding="utf-8")
        if saved.model.heads.use_transducer and (table := vocab.vocab_table(saved.record.tokenizer)):
            (staging / VOCAB_FILE).write_text(table, encoding="utf-8")
        differences = check.check_graphs(saved.model, bundles, staging)
        trials = {b.head: check.check_in_sherpa(saved, b, staging, clips, texts) for b in bundles if has_sherpa}
        sizes = {file.name: file.stat().st_size for file in sorted(staging.iterdir())}
        for file in sizes:
            os.replace(staging / file, settings.out / file)

    if lossy := [file for file, difference in differences.items() if difference > check.INT8_TOLERANCE]:
        notes.append(f"Quantising changes {', '.join(lossy)} a lot. Measure the int8 WER with --cuts before using it.")
    if stale := [file for file in (*_GRAPH_FILES, VOCAB_FILE) if file not in sizes and (settings.out / file).exists()]:
        notes.append(f"{', '.join(stale)} in {settings.out} came from another model, and may not fit {TOKENS_FILE}.")
    for note in notes:
        warn(note)
    return {
        "checkpoint": saved.name,
        "out": str(settings.out),
        "files": sizes,
        "loaders": {bundle.head: bundle.loader for bundle in bundles},
        "streaming": streaming,
        "differences": differences,
        "sherpa_onnx": trials or None,
        "warnings": notes,
    }


def _choose_streaming(encoder: "Encoder", settings: ExportSettings) -> tuple[Chunking | None, StreamingExport | None]:
    """A causal model streams, unless its chunk is the whole utterance."""
    from zipssl.asr.onnx.streaming import tail_padding_s

    asked = settings.chunk_size, settings.left_context_frames
    if encoder.chunking is None and asked == (None, None):
        return None, None
    chunking = encoder.choose_chunking(*asked)
    if chunking.size == UNLIMITED:
        encoder.chunking = chunking
        return None, None
    return chunking, {
        "chunk_size": chunking.size,
        "left_context_frames": chunking.past_frames,
        "description": chunking.describe(encoder.config.input_spec.rate_hz),
        "tail_padding_seconds": tail_padding_s(encoder.in_steps(chunking)),
    }


def describe(result: ExportResult) -> str:
    lines = [f"Wrote to {result['out']}:"]
    for name, size in result["files"].items():
        difference = result["differences"].get(name)
        checked = "" if difference is None else f"  differs from the model by {difference:.1e}"
        lines.append(f"  {name:18}{format_bytes(size):>12}{checked}")
    if streaming := result["streaming"]:
        tail_s = streaming["tail_padding_seconds"]
        lines.append(f"They stream in {streaming['description']}. End each stream with {tail_s:g} s of silence.")
    for head, loader in result["loaders"].items():
        lines.append(f"Load the {head} head with sherpa_onnx.{'Online' if streaming else 'Offline'}Recognizer.{loader}")
        for precision, trial in (result["sherpa_onnx"] or {}).get(head, {}).items():
            clips = format_count(trial["clips"], "clip" if "wer" in trial else "synthetic clip")
            line = f"  {precision} in sherpa-onnx: our text on {trial['same_text']} of {clips}"
            if "wer" in trial:
                line += f", WER {trial['wer']:.1f}%, {trial['audio_seconds_per_second']:.0f} s of audio a second"
            lines.append(line)
    if result["loaders"] and result["sherpa_onnx"] is None:
        lines.append("Checked with onnxruntime only: sherpa-onnx is not installed")
    return "\n".join(lines)


COMMAND = Command(ExportSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
