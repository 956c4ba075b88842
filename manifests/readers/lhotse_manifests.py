"""lhotse's cuts, or its recordings with their supervisions."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from manifests.readers.keyed import KeyedFile
from manifests.readers.options import ReadOptions
from zipssl.data.cut import Cut, where
from zipssl.data.json_files import decode, entries
from zipssl.data.lhotse_format import AugmentedCutError, Entry, Recording, Supervision, lies_inside, parse_entry, to_cut
from zipssl.data.text_files import TextFile

_RECORDING = msgspec.json.Decoder(Recording, strict=False)
_SUPERVISION = msgspec.json.Decoder(Supervision, strict=False)


def read_cuts(path: Path, options: ReadOptions) -> Iterator[Cut]:
    file = options.file(path)
    parsed = ((line, parse_entry(text, file, line)) for line, text in entries(file))
    return _plain_cuts(((file, line, part) for line, entry in parsed for part in _parts(entry, options)), options)


def read_recordings(recordings: Path, supervisions: Path | None, options: ReadOptions) -> Iterator[Cut]:
    """A cut for each supervision, and for each recording that has none."""
    return _plain_cuts(_joined(options.file(recordings), supervisions), options)


def _plain_cuts(found: Iterator[tuple[TextFile, int, Entry]], options: ReadOptions) -> Iterator[Cut]:
    """icefall's manifests hold each cut at three speeds. The copies are left out, unless there is nothing else."""
    locator, first_augmented = None, None
    for file, line, entry in found:
        try:
            cut = to_cut(entry, file, line, options.allow_commands)
        except AugmentedCutError as error:
            first_augmented = first_augmented or error
            options.notes.add("left out, as it is a mixed, padded or perturbed copy", entry.id)
            continue
        if cut.text is None and any(supervision.text for supervision in entry.supervisions or ()):
            what = "kept without its transcript, as a supervision lies outside it or has no text"
            options.notes.add(what, f"{cut.id} at {where(file.path, line)}")
        locator = locator or options.locator(file.path)
        if not cut.is_command:
            cut.audio = locator.find(cut.audio)
        yield cut
    if first_augmented and locator is None:
        raise first_augmented


def _parts(entry: Entry, options: ReadOptions) -> list[Entry]:
    """A long cut, such as a whole meeting, gives its supervisions one by one. Labels keep it whole."""
    duration_s = entry.duration or 0.0
    if duration_s <= options.max_cut_duration_s or (entry.custom and entry.custom.kmeans):
        return [entry]
    inside = [supervision for supervision in entry.supervisions or () if lies_inside(supervision, duration_s)]
    if not inside or (len(inside) == 1 and inside[0].duration > duration_s - 1):
        return [entry]
    return [_trimmed(entry, supervision) for supervision in inside]


def _trimmed(entry: Entry, supervision: Supervision) -> Entry:
    return replace(
        entry,
        id=supervision.id,
        start=max(0.0, round((entry.start or 0.0) + supervision.start, 8)),
        duration=supervision.duration,
        channel=entry.channel if supervision.channel is None else supervision.channel,
        supervisions=[replace(supervision, start=0.0)],
    )


def _joined(file: TextFile, supervisions_path: Path | None) -> Iterator[tuple[TextFile, int, Entry]]:
    def whole(text: str, line: int) -> Entry:
        recording = decode(_RECORDING, text, file, line)
        return Entry(recording.id, 0.0, recording.duration, recording=recording)

    keyed = ((str(whole(text, line).id), text, line) for line, text in entries(file))
    with closing(KeyedFile(file, keyed)) as recordings:
        if supervisions_path:
            supervisions, entry = file.other(supervisions_path), None
            for line, text in entries(supervisions):
                supervision = decode(_SUPERVISION, text, supervisions, line)
                if entry is None or entry.id != supervision.recording_id:
                    if (found := recordings.take(str(supervision.recording_id))) is None:
                        cause = f"recording {supervision.recording_id} is not in {file.path.name}."
                        raise supervisions.error(line, cause, "Add it there, or remove the supervision.")
                    entry = whole(*found)
                yield supervisions, line, _trimmed(entry, supervision)
        for _, text, line in recordings.unused():
            yield file, line, whole(text, line)
