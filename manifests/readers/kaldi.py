"""Kaldi data folders: `wav.scp`, with any of `segments`, `text`, `utt2spk` and `reco2file_and_channel`."""

import re
from collections.abc import Callable, Iterator
from itertools import starmap
from pathlib import Path

from msgspec.structs import replace

from manifests.ledger import Item, Reason
from manifests.readers.columns import TimeParser, is_audio_path
from manifests.readers.context import ReadContext
from manifests.readers.keyed import by_key, keyed_lines
from manifests.readers.rows import parse_channel
from zipssl.data.cut import CommandRefused, Cut, clean_text, has_audio_suffix, where
from zipssl.data.text_files import TextFile

_COMPANIONS = ("text", "utt2spk", "segments", "reco2file_and_channel")
_ARCHIVE = re.compile(r"\.ark:\d+$")


def is_recording_list(path: Path, head_lines: list[str]) -> bool:
    if path.name.lower() == "wav.scp":
        return True
    rows = [line.strip().split(None, 1) for line in head_lines if not line.startswith("# ")]
    # A line of fairseq's letters also ends in a bar, but has no path or option.
    command = r"\|$" if path.suffix == ".scp" else r"(\w[/.]\w|\s--?\w).*\|$"
    return bool(rows) and all(
        len(row) == 2 and _is_key(row[0]) and (is_audio_path(row[1]) or re.search(command, row[1])) for row in rows
    )


def read_kaldi(scp_path: Path, context: ReadContext) -> Iterator[Cut]:
    scp, locator = context.read(scp_path), context.locator(scp_path)
    names = {path.name.lower().removesuffix(".gz").removesuffix(".txt"): path for path in scp_path.parent.iterdir()}
    files = {name: context.read(path) for name, path in names.items() if name in _COMPANIONS and path.is_file()}
    with (
        by_key(files.get("text")) as texts,
        by_key(files.get("utt2spk")) as speakers,
        by_key(files.get("reco2file_and_channel")) as sides,
    ):

        def recording(key: str, value: str, line: int) -> Cut:
            cut = _recording(key, value, line, scp)
            if cut.is_command and not context.settings.allow_commands:
                raise CommandRefused(where(scp.path, line), cut.audio)
            if not cut.is_command and (side := sides.take(key)) and side[0][-1:].isalpha():
                cut.channel = parse_channel(side[0][-1], cut.audio, locator)
            return cut

        cuts: Iterator[Cut] = starmap(recording, keyed_lines(scp))
        if "segments" in files:
            cuts = _segments(files["segments"], scp, recording, context)
        for cut in cuts:
            if found := texts.take(cut.id):
                cut.text, cut.text_source = clean_text(found[0]), where(files["text"].path, found[1])
            elif files.keys() & {"text", "segments"}:
                cut.text_source = str(scp_path)
            # Kaldi's way to say that the speaker is unknown is to repeat the utterance's id.
            if (found := speakers.take(cut.id)) and found[0] != cut.id:
                cut.speaker = found[0] or None
            yield cut
        for key, _, line in texts.unused():
            context.ledger.record(Item.TRANSCRIPT, f"{where(files['text'].path, line)}, {key}", Reason.NO_AUDIO)


def _is_key(word: str) -> bool:
    """Whether a line's first word is an id, rather than part of a table row or of a path with a space in it."""
    return not re.search(r"[\\;,|]|^[/~.]", word) and not has_audio_suffix(word)


def _recording(key: str, value: str, line: int, scp: TextFile) -> Cut:
    if value.endswith("|"):
        return Cut(key, value[:-1].strip(), line=line, is_command=True)
    if not value:
        raise scp.error(line, f"{key} has no audio.", "Write an id, a space and a path on each line.")
    if _ARCHIVE.search(value):
        raise scp.error(line, f"the audio of {key} is inside a Kaldi archive.", "Unpack it to files with wav-copy.")
    return Cut(key, value.strip("\"'"), line=line)


def _segments(
    file: TextFile, scp: TextFile, recording: Callable[[str, str, int], Cut], context: ReadContext
) -> Iterator[Cut]:
    times, whole = TimeParser(file), None
    with by_key(scp) as recordings:
        for key, rest, line in keyed_lines(file):
            fields = rest.split()
            if len(fields) not in (3, 4) or not all(map(str.isdecimal, fields[3:])):
                raise file.error(line, "this is not a segment.", "Write its id, its recording's id, its start and end.")
            if whole is None or whole.id != fields[0]:
                if (found := recordings.take(fields[0])) is None:
                    cause = f"recording {fields[0]} is not in {scp.path.name}."
                    raise file.error(line, cause, "Add it there, or remove the segment.")
                whole = recording(fields[0], *found)
            start_s = times.seconds(fields[1], "the start", line) or 0.0
            end_s = None if re.fullmatch(r"-1([.,]0*)?", fields[2]) else times.seconds(fields[2], "the end", line)
            if end_s is not None and end_s <= start_s:
                raise file.error(line, f"segment {key} does not end after its start.", "Correct or remove it.")
            duration_s = None if end_s is None else round(end_s - start_s, 8)
            channel = int(fields[3]) if fields[3:] else whole.channel
            yield replace(whole, id=key, start_s=start_s, duration_s=duration_s, channel=channel, line=line)
        for _, audio, _ in recordings.unused():
            context.ledger.record(Item.AUDIO, context.locator(scp.path).find(audio), Reason.UNLISTED)
