"""Kaldi data folders: `wav.scp`, with any of `segments`, `text` and `utt2spk` beside it."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from manifests.readers.columns import Times
from manifests.readers.keyed import KeyedFile, keyed_lines
from manifests.readers.options import ReadOptions
from zipssl.data.cut import Cut, clean_text, command_refusal, has_audio_suffix, where
from zipssl.data.locate import AudioLocator
from zipssl.data.text_files import TextFile

_ARCHIVE = re.compile(r"\.ark:\d+$")


def is_recording_list(path: Path, head_lines: list[str]) -> bool:
    if path.name.lower() == "wav.scp":
        return True
    rows = [line.split(None, 1) for line in head_lines if not line.startswith("# ")]
    return bool(rows) and all(
        len(row) == 2 and _is_key(row[0]) and (has_audio_suffix(row[1].strip()) or row[1].rstrip().endswith("|"))
        for row in rows
    )


def read_kaldi(scp_path: Path, options: ReadOptions) -> Iterator[Cut]:
    scp = options.file(scp_path)
    names = {path.name.lower().removesuffix(".gz").removesuffix(".txt"): path for path in scp_path.parent.iterdir()}
    files = {name: options.file(path) for name, path in names.items() if path.is_file()}
    locator = options.locator(scp_path)
    with ExitStack() as stack:

        def keyed(file: TextFile) -> KeyedFile:
            return stack.enter_context(closing(KeyedFile(file, keyed_lines(file))))

        if not options.allow_commands:  # Before anything else, and also for recordings that no segment uses.
            for _, value, line in keyed_lines(scp):
                if value.endswith("|"):
                    raise command_refusal(where(scp_path, line), value)
        texts, speakers = (keyed(files[name]) if name in files else None for name in ("text", "utt2spk"))
        if "segments" in files:
            cuts = _segments(files["segments"], keyed(scp), locator, options)
        else:
            cuts = (_recording(key, value, line, scp, locator) for key, value, line in keyed_lines(scp))
        for cut in cuts:
            if texts and (found := texts.take(cut.id)):
                cut.text = clean_text(found[0])
            # Kaldi's way to say that the speaker is unknown is to repeat the utterance's id.
            if speakers and (found := speakers.take(cut.id)) and found[0] != cut.id:
                cut.speaker = found[0] or None
            yield cut
        for key, _, line in texts.unused() if texts else ():
            options.notes.add("a transcript belongs to no audio", f"{key} at {where(files['text'].path, line)}")


def _is_key(word: str) -> bool:
    """Not the start of a path that holds a space, nor a row of a table."""
    return not re.search(r"[\\;,|]|^[/~.]", word) and not has_audio_suffix(word)


def _recording(key: str, value: str, line: int, scp: TextFile, locator: AudioLocator) -> Cut:
    if value.endswith("|"):
        return Cut(key, value[:-1].strip(), line=line, is_command=True)
    if not value:
        raise scp.error(line, f"{key} has no audio.", "Write an id, a space and a path on each line.")
    if _ARCHIVE.search(value):
        raise scp.error(line, f"the audio of {key} is inside a Kaldi archive.", "Unpack it to files with wav-copy.")
    return Cut(key, locator.find(value.strip("\"'")), line=line)


def _segments(file: TextFile, recordings: KeyedFile, locator: AudioLocator, options: ReadOptions) -> Iterator[Cut]:
    times = Times(file)
    whole = None
    for key, rest, line in keyed_lines(file):
        fields = rest.split()
        if len(fields) not in (3, 4) or not all(map(str.isdecimal, fields[3:])):
            raise file.error(line, "this is not a segment.", "Write its id, its recording's id, its start and its end.")
        if whole is None or whole.id != fields[0]:
            if (found := recordings.take(fields[0])) is None:
                cause = f"recording {fields[0]} is not in {recordings.file.path.name}."
                raise file.error(line, cause, "Add it there, or remove the segment.")
            whole = _recording(fields[0], *found, recordings.file, locator)
        start_s = times.seconds(fields[1], "the start", line) or 0.0
        end_s = None if re.fullmatch(r"-1([.,]0*)?", fields[2]) else times.seconds(fields[2], "the end", line)
        if end_s is not None and end_s <= start_s:
            raise file.error(line, f"segment {key} does not end after its start.", "Correct or remove it.")
        duration_s = None if end_s is None else round(end_s - start_s, 8)
        channel = int(fields[3]) if fields[3:] else None
        yield Cut(key, whole.audio, start_s, duration_s, channel, line=line, is_command=whole.is_command)
    for key, _, _ in recordings.unused():
        options.notes.add("left out, as it has no segment", f"recording {key}")
