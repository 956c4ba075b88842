"""Transcribe audio files of any length and rate."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, TypedDict

import msgspec
import numpy as np

from finetune.live import LiveAudio, LiveSettings
from finetune.recordings import Recording, find_recordings
from finetune.settings import ModelSource
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.transcript import Transcript, to_srt
from zipssl.command import Command
from zipssl.config import option
from zipssl.errors import AudioError, UserError
from zipssl.files import write_text
from zipssl.messages import progress, warn

FORMAT_VERSION = 1
_SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt"}


@dataclass(frozen=True)
class TranscribeSettings:
    """Write down what is said in audio files. Those over 30 s are cut at pauses."""

    audio: tuple[Path, ...] = option((), "audio files of any length and rate, folders, or cuts files", positional=True)
    source: ModelSource = field(default_factory=ModelSource)
    format: Literal["text", "json", "srt"] = option(
        "text", "plain text, JSON with word times and confidences, or subtitles"
    )
    out: Path | None = option(None, "a folder for NAME.txt, .json or .srt, or such a file for one recording")
    search: SearchSettings = field(default_factory=SearchSettings)
    live: LiveSettings = field(default_factory=LiveSettings)

    def __post_init__(self) -> None:
        if not self.audio and not self.live.stream:
            raise UserError("AUDIO is missing.", "Name audio files, or give --stream - to read a pipe.")
        if self.live.stream and (self.audio or self.out):
            raise UserError("--stream reads one source and prints its text.", "Drop --out and any other audio.")


class TranscribeResult(TypedDict):
    format: str
    files: list[dict[str, object]]  # a `Transcript`'s fields, with "audio", "output" and a cut's "id"
    skipped: list[str]


def live_lines(settings: TranscribeSettings) -> Iterator[str] | None:
    """Subtitles wait for the end, since a cue's length depends on the next."""
    is_live = settings.live.stream and settings.format != "srt"
    return _live_audio(settings).lines(settings.format == "json") if is_live else None


def _live_audio(settings: TranscribeSettings) -> LiveAudio:
    from zipssl.asr.recognizer import Recognizer

    return LiveAudio(Recognizer(settings.source.load(), settings.search), settings.live)


def run(settings: TranscribeSettings) -> TranscribeResult:
    if source := settings.live.stream:
        heard = {"format_version": FORMAT_VERSION, "audio": str(source), **asdict(_live_audio(settings).transcript())}
        return {"format": settings.format, "files": [{**heard, "output": None}], "skipped": []}
    recordings = find_recordings(settings.audio)
    targets = _targets(settings, recordings)

    from zipssl.asr.recognizer import Recognizer

    recognizer = Recognizer(settings.source.load(), settings.search)
    if recognizer.head == "attention" and settings.format != "text":
        raise UserError("The attention head gives no word times.", "Give --format text, or use another --head.")
    files = []
    failures: dict[Recording, AudioError] = {}

    def blocks(recording: Recording) -> Iterator[np.ndarray]:
        try:
            yield from recording.read()
        except AudioError as error:
            failures[recording] = error

    transcripts = progress(recognizer.recognize_all(map(blocks, recordings)), "Transcribing", len(recordings))
    for recording, target, transcript in zip(recordings, targets, transcripts, strict=True):
        if recording in failures:
            continue
        if not transcript.text:
            warn(f"no words were recognised in {recording}")
        names = {"audio": str(recording.audio)} | ({"id": recording.cut_id} if recording.cut_id else {})
        record = {"format_version": FORMAT_VERSION, **names, **asdict(transcript)}
        if target:
            write_text(target, _render(record, settings.format) + "\n")
        files.append({**record, "output": str(target) if target else None})
    if not files:
        raise next(iter(failures.values()))
    for failure in failures.values():
        warn(f"skipped: {failure}")
    return {"format": settings.format, "files": files, "skipped": [str(failure) for failure in failures.values()]}


def _targets(settings: TranscribeSettings, recordings: list[Recording]) -> Sequence[Path | None]:
    """Where each file's transcript goes. Mistakes are refused here, before decoding starts."""
    if settings.out is None:
        if settings.format == "srt" and len(recordings) > 1:
            raise UserError("Subtitles for several files cannot be printed as one.", "Give --out DIR.")
        return [None] * len(recordings)
    suffix = _SUFFIXES[settings.format]
    is_one_file = settings.out.suffix == suffix and len(recordings) == 1 and not settings.out.is_dir()
    sources: dict[Path, Recording] = {}
    for each in recordings:
        target = settings.out if is_one_file else settings.out / f"{each.stem}{suffix}"
        if sources.setdefault(target, each) is not each:
            raise UserError(f"{sources[target]} and {each} would both be written to {target}.", "Rename one of them.")
        # Corpora keep their transcripts in a .txt beside the audio.
        if suffix == ".txt" and target.exists() and target.resolve().parent == each.audio.absolute().parent.resolve():
            raise UserError(f"{target} may be the true transcript of {each}.", "Give another --out, or remove it.")
    return list(sources)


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
    return "\n".join(f"{file.get('id', file['audio'])}\t" * is_labelled + _render(file, form) for file in files)


COMMAND = Command(TranscribeSettings, run, describe, live=live_lines)

if __name__ == "__main__":
    COMMAND.main()
