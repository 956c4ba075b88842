"""Transcribe audio files of any length and rate."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, TypedDict

import msgspec
import numpy as np

from finetune.settings import ModelSource
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.transcript import Transcript, to_srt
from zipssl.command import Command
from zipssl.config import REQUIRED, option
from zipssl.errors import AudioError, UserError
from zipssl.files import write_text
from zipssl.messages import progress, warn

FORMAT_VERSION = 1
_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt"}


@dataclass(frozen=True)
class TranscribeSettings:
    """Write down what is said in audio files. Those over 30 s are cut at pauses."""

    audio: tuple[Path, ...] = option(REQUIRED, "audio files of any length and sample rate", positional=True)
    source: ModelSource = field(default_factory=ModelSource)
    format: Literal["text", "json", "srt"] = option("text", "plain text, JSON with word times, or subtitles")
    out: Path | None = option(None, "a folder for NAME.txt, .json or .srt, or such a file for one recording")
    search: SearchSettings = field(default_factory=SearchSettings)


class TranscribeResult(TypedDict):
    format: str
    files: list[dict[str, object]]  # a `Transcript`'s fields, with "audio" and "output"
    skipped: list[str]


def run(settings: TranscribeSettings) -> TranscribeResult:
    targets = _targets(settings)

    from zipssl.asr.loading import load_model
    from zipssl.asr.recognizer import Recognizer
    from zipssl.audio.io import stream_audio

    recognizer = Recognizer(load_model(settings.source.checkpoint, settings.source.avg), settings.search)
    if recognizer.head == "attention" and settings.format != "text":
        raise UserError("The attention head gives no word times.", "Give --format text, or use another --head.")
    files = []
    failures: dict[Path, AudioError] = {}

    def blocks(audio: Path) -> Iterator[np.ndarray]:
        try:
            yield from stream_audio(audio)
        except AudioError as error:
            failures[audio] = error

    transcripts = progress(recognizer.recognize_all(map(blocks, targets)), "Transcribing", len(targets))
    for (audio, target), transcript in zip(targets.items(), transcripts, strict=True):
        if audio in failures:
            continue
        if not transcript.text:
            warn(f"no words were recognised in {audio}")
        record = {"format_version": FORMAT_VERSION, "audio": str(audio), **asdict(transcript)}
        if target:
            write_text(target, _render(record, settings.format) + "\n")
        files.append({**record, "output": str(target) if target else None})
    if not files:
        raise next(iter(failures.values()))
    for failure in failures.values():
        warn(f"skipped: {failure}")
    return {"format": settings.format, "files": files, "skipped": [str(failure) for failure in failures.values()]}


def _targets(settings: TranscribeSettings) -> dict[Path, Path | None]:
    """Where each file's transcript goes. Mistakes are refused here, before decoding starts."""
    for audio in settings.audio:
        if audio.suffix == ".pt":
            raise UserError(f"{audio} is a model, not audio.", f"Give it as --checkpoint {audio}.")
        if not audio.is_file():
            cause = f"{audio} is a folder." if audio.is_dir() else f"The audio file {audio} does not exist."
            raise UserError(cause, "Name audio files, as in recordings/*.wav.")
    if settings.out is None:
        if settings.format == "srt" and len(settings.audio) > 1:
            raise UserError("Subtitles for several files cannot be printed as one.", "Give --out DIR.")
        return dict.fromkeys(settings.audio)
    suffix = _SUFFIXES[settings.format]
    is_one_file = settings.out.suffix == suffix and len(settings.audio) == 1 and not settings.out.is_dir()
    # Folders below the common one are kept, so that a/1.wav and b/1.wav get different files.
    absolute = {audio: Path(os.path.abspath(audio)) for audio in settings.audio}
    root = os.path.commonpath([path.parent for path in absolute.values()])
    sources: dict[Path, Path] = {}
    for audio, path in absolute.items():
        target = settings.out if is_one_file else settings.out / path.relative_to(root).with_suffix(suffix)
        if sources.setdefault(target, audio) != audio:
            raise UserError(f"{sources[target]} and {audio} would both be written to {target}.", "Rename one of them.")
        # Corpora keep their transcripts in a .txt beside the audio.
        if suffix == ".txt" and target.exists() and target.resolve().parent == audio.absolute().parent.resolve():
            raise UserError(f"{target} may be the true transcript of {audio}.", "Give another --out, or remove it.")
    return {audio: target for target, audio in sources.items()}


def _render(record: dict[str, object], form: str) -> str:
    if form == "srt":
        transcript = msgspec.convert(record, Transcript)
        return to_srt(transcript.words, transcript.duration)
    if form == "json":
        return json.dumps({key: value for key, value in record.items() if key != "output"}, ensure_ascii=False)
    return str(record["text"])


def describe(result: TranscribeResult) -> str:
    files, form = result["files"], result["format"]
    if files[0]["output"]:
        return "\n".join(f"Wrote {file['output']}" for file in files)
    is_labelled = form == "text" and len(files) + len(result["skipped"]) > 1
    return "\n".join(f"{file['audio']}\t" * is_labelled + _render(file, form) for file in files)


COMMAND = Command(TranscribeSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
