"""lhotse's cuts, or its recordings with their supervisions."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from manifests.ledger import Item, Reason
from manifests.readers.context import ReadContext
from manifests.readers.keyed import by_key
from manifests.splits import split_of
from zipssl.data.cut import Cut, where
from zipssl.data.json_files import decode, entries
from zipssl.data.lhotse_format import (
    AudioSource,
    AugmentedCutError,
    LhotseCut,
    Recording,
    Supervision,
    channel_list,
    parse_entry,
    to_cut,
)
from zipssl.data.text_files import TextFile

_RECORDING = msgspec.json.Decoder(Recording, strict=False)
_SUPERVISION = msgspec.json.Decoder(Supervision, strict=False)


def read_cuts(path: Path, context: ReadContext) -> Iterator[Cut]:
    file = context.read(path, is_lhotse=True)
    parsed = ((line, parse_entry(text, file, line)) for line, text in entries(file))
    parts = ((file, line, part) for line, entry in parsed for part in _parts(entry, where(path, line), context))
    return _plain_cuts(parts, context)


def _plain_cuts(found: Iterator[tuple[TextFile, int, LhotseCut]], context: ReadContext) -> Iterator[Cut]:
    """icefall's manifests hold each cut at three speeds. The copies are left out, unless there is nothing else."""
    has_plain, first_augmented = False, None
    for file, line, entry in found:
        for part, mix in _by_channel(entry):
            place = f"{where(file.path, line)}, {part.id}"
            has_text = any(supervision.text for supervision in part.supervisions or ())
            try:
                cut = to_cut(part, file, line, context.settings.allow_commands)
            except AugmentedCutError as error:
                first_augmented = first_augmented or error
                context.note("left out, as it is a mixed, padded or perturbed copy", part.id)
                if has_text:
                    context.ledger.record(Item.TRANSCRIPT, place, Reason.AUGMENTED)
                continue
            if cut.text is None and has_text:
                context.ledger.record(Item.TRANSCRIPT, place, Reason.OUTSIDE_CUT)
            for custom in filter(None, [part.custom, *(each.custom for each in part.supervisions or ())]):
                cut.split = cut.split or split_of(str(custom.split))
            cut.text_source, cut.mix, has_plain = place, mix, True
            yield cut
    if first_augmented and not has_plain:
        raise first_augmented


def _by_channel(entry: LhotseCut) -> list[tuple[LhotseCut, tuple[tuple[str, int], ...]]]:
    """(cut, the channels to mix for it). A cut loads one channel of one file, or all of them.

    For any other choice, each channel becomes a cut with its own words. If words span channels, those are mixed.
    """
    if isinstance(entry.channel, int) or not (recording := entry.recording) or (entry.custom and entry.custom.kmeans):
        return [(entry, ())]
    files = {channel: (s.source, at) for s in recording.sources for at, channel in enumerate(s.channels)}
    channels, said = entry.channel or list(files), entry.supervisions or []
    is_loadable = len(channels) < 2 or any(source.channels == channels for source in recording.sources)
    if is_loadable or any(s.type != "file" for s in recording.sources) or not files.keys() >= set(channels):
        return [(entry, ())]
    if all(len(channel_list(supervision.channel)) == 1 for supervision in said):
        own = {channel: [s for s in said if channel_list(s.channel) == [channel]] for channel in channels}
        return [(replace(entry, id=f"{entry.id}-ch{n}", channel=n, supervisions=own[n]), ()) for n in channels]
    as_one = replace(recording, sources=[AudioSource("file", channels, files[channels[0]][0])])
    return [(replace(entry, recording=as_one), tuple(files[channel] for channel in channels))]


def _parts(entry: LhotseCut, place: str, context: ReadContext) -> list[LhotseCut]:
    """Split a long cut, such as a whole meeting, into its supervisions. One that has cluster labels stays whole."""
    duration_s = entry.duration or 0.0
    if duration_s <= context.settings.max_cut_duration or (entry.custom and entry.custom.kmeans):
        return [entry]
    inside = [supervision for supervision in entry.supervisions or () if supervision.lies_inside(duration_s)]
    if not inside or (len(inside) == 1 and inside[0].duration > duration_s - 1):
        return [entry]
    for supervision in entry.supervisions or ():
        if supervision.text and not supervision.lies_inside(duration_s):
            context.ledger.record(Item.TRANSCRIPT, f"{place}, {supervision.id}", Reason.OUTSIDE_CUT)
    return [_trimmed(entry, supervision) for supervision in inside]


def _trimmed(entry: LhotseCut, supervision: Supervision) -> LhotseCut:
    return replace(
        entry,
        id=supervision.id,
        start=max(0.0, round((entry.start or 0.0) + supervision.start, 8)),
        duration=supervision.duration,
        channel=entry.channel if supervision.channel is None else supervision.channel,
        supervisions=[replace(supervision, start=0.0)],
    )


def read_recordings(path: Path, supervisions: Path | None, context: ReadContext) -> Iterator[Cut]:
    """A cut for each supervision, and for each recording that has none."""
    partner = context.read(supervisions, is_lhotse=True) if supervisions else None
    return _plain_cuts(_joined(context.read(path, is_lhotse=True), partner), context)


def _joined(file: TextFile, supervisions: TextFile | None) -> Iterator[tuple[TextFile, int, LhotseCut]]:
    def whole(text: str, line: int) -> LhotseCut:
        recording = decode(_RECORDING, text, file, line)
        return LhotseCut(recording.id, 0.0, recording.duration, recording=recording)

    keyed = ((str(whole(text, line).id), text, line) for line, text in entries(file))
    with by_key(file, keyed) as recordings:
        if supervisions:
            entry = None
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
