"""lhotse's cuts, or its recordings with their supervisions. Each cut keeps its whole entry."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from manifests.ledger import Item, Reason
from manifests.output import is_prepared
from manifests.readers.context import ReadContext
from manifests.readers.keyed import by_key
from manifests.splits import split_of
from zipssl.data.cut import Cut, where
from zipssl.data.json_files import decode, entries
from zipssl.data.lhotse_format import (
    LhotseCut,
    Recording,
    Supervision,
    channel_list,
    on_channels,
    parse_entry,
    parse_raw,
    to_cut,
    typed,
)
from zipssl.data.lhotse_sources import RawEntry, to_json
from zipssl.data.text_files import TextFile

_RECORDING = msgspec.json.Decoder(Recording, strict=False)
_SUPERVISION = msgspec.json.Decoder(Supervision, strict=False)


def read_cuts(path: Path, context: ReadContext) -> Iterator[Cut]:
    file = context.read(path, is_lhotse=True)
    for line, text in entries(file):
        yield from cuts_of_entry(text, file, line, context)


def cuts_of_entry(text: str, file: TextFile, line: int, context: ReadContext) -> Iterator[Cut]:
    """Usually one. A long cut, such as a whole meeting, gives its supervisions."""
    entry = parse_entry(text, file, line)
    if not (inside := _supervisions_to_trim_to(entry, where(file.path, line), context)):
        return _by_channel(entry, text, file, line, context)
    raw = parse_raw(text, file, line)
    parts = (_trimmed(raw, raw["supervisions"][place]) for place in inside)
    return (cut for part in parts for cut in _by_channel(typed(part), to_json(part), file, line, context))


def _by_channel(
    entry: LhotseCut, text: str, file: TextFile, line: int, context: ReadContext, even_unspoken: bool = False
) -> Iterator[Cut]:
    """The sides of a call, in a file each and each with its own words, become a cut each."""
    channels, said = channel_list(entry.channel), entry.supervisions or []
    has_labels = entry.custom and entry.custom.kmeans
    sources = entry.recording.sources if entry.recording else []
    is_stored = set(channels) <= {channel for source in sources for channel in source.channels}
    is_spread = len(channels) > 1 and is_stored and all(source.channels != channels for source in sources)
    has_own_words = even_unspoken or any(each.text for each in said)
    if not is_spread or has_labels or not has_own_words or any(len(channel_list(s.channel)) != 1 for s in said):
        yield _proposed(entry, text, file, line, context)
        return
    raw = parse_raw(text, file, line)
    for number in channels:
        own = [each for each in raw.get("supervisions") or () if each["channel"] in (number, [number])]
        side = raw | {"id": f"{entry.id}-ch{number}", "supervisions": own} | on_channels(number)
        yield _proposed(typed(side), to_json(side), file, line, context)


def _proposed(entry: LhotseCut, text: str, file: TextFile, line: int, context: ReadContext) -> Cut:
    cut = to_cut(entry, text, file, line, context.settings.allow_commands)
    cut.text_source, said = f"{where(file.path, line)}, {entry.id}", entry.said()
    if cut.text is None and any(supervision.text for supervision in said):
        context.ledger.record(Item.TRANSCRIPT, cut.text_source, Reason.OUTSIDE_CUT)
    for custom in filter(None, [entry.custom, *(each.custom for each in said)]):
        # A cut that an earlier run held out still names the split that it came from.
        if custom.split is not None and not is_prepared(file.path):
            cut.split = cut.split or split_of(str(custom.split))
    return cut


def _supervisions_to_trim_to(entry: LhotseCut, place: str, context: ReadContext) -> list[int]:
    """Their places. A cut that has cluster labels stays whole."""
    duration_s, said = entry.duration or 0.0, entry.supervisions or []
    if duration_s <= context.settings.max_cut_duration or (entry.custom and entry.custom.kmeans):
        return []
    inside = [index for index, supervision in enumerate(said) if supervision.lies_inside(duration_s)]
    if not inside or (len(inside) == 1 and said[inside[0]].duration > duration_s - 1):
        return []
    for supervision in said:
        if supervision.text and not supervision.lies_inside(duration_s):
            context.ledger.record(Item.TRANSCRIPT, f"{place}, {supervision.id}", Reason.OUTSIDE_CUT)
    return inside


def _trimmed(entry: RawEntry, supervision: RawEntry) -> RawEntry:
    start_s = max(0.0, round(float(entry.get("start") or 0.0) + float(supervision["start"]), 8))
    part = {"id": supervision["id"], "start": start_s, "duration": supervision["duration"]}
    channels = {} if supervision.get("channel") is None else on_channels(supervision["channel"])
    return entry | part | channels | {"supervisions": [supervision | {"start": 0.0}]}


def read_recordings(path: Path, supervisions: Path | None, context: ReadContext) -> Iterator[Cut]:
    """A cut for each supervision, and for each recording that has none."""
    partner = context.read(supervisions, is_lhotse=True) if supervisions else None
    for file, line, entry in _joined(context.read(path, is_lhotse=True), partner):
        yield from _by_channel(typed(entry), to_json(entry), file, line, context, even_unspoken=True)


def _joined(file: TextFile, supervisions: TextFile | None) -> Iterator[tuple[TextFile, int, RawEntry]]:
    def whole(text: str, line: int) -> RawEntry:
        recording = decode(_RECORDING, text, file, line)
        channels = [channel for source in recording.sources for channel in source.channels]
        entry: RawEntry = {"id": recording.id, "start": 0.0, "duration": recording.duration, "supervisions": []}
        return entry | {"recording": parse_raw(text, file, line)} | on_channels(channels)

    keyed = ((str(decode(_RECORDING, text, file, line).id), text, line) for line, text in entries(file))
    with by_key(file, keyed) as recordings:
        if supervisions:
            entry = None
            for line, text in entries(supervisions):
                name = decode(_SUPERVISION, text, supervisions, line).recording_id
                if entry is None or entry["id"] != name:
                    if (found := recordings.take(str(name))) is None:
                        cause = f"recording {name} is not in {file.path.name}."
                        raise supervisions.error(line, cause, "Add it there, or remove the supervision.")
                    entry = whole(*found)
                yield supervisions, line, _trimmed(entry, parse_raw(text, supervisions, line))
        for _, text, line in recordings.unused():
            yield file, line, whole(text, line)
