"""A measured cut's entry for the output: the one that it came with, changed only where the cut has changed."""

import msgspec

from zipssl.data.cut import Cut
from zipssl.data.lhotse_format import (
    entry_of,
    on_channels,
    overlapping,
    plain_entry,
    spans_of,
    typed,
    written_entry,
)
from zipssl.data.lhotse_sources import RawEntry, set_address


def output_entry(cut: Cut, file_names_clash: bool = False) -> RawEntry:
    fresh = msgspec.to_builtins(plain_entry(cut, file_names_clash))
    entry = written_entry(cut) if cut.entry else {}
    if "id" not in entry:  # At most the spare fields of a sample.
        custom = entry.get("custom", {}) | fresh.get("custom", {})
        entry = fresh | ({"custom": custom} if custom else {})
        set_address(entry, entry["recording"]["sources"][0], cut.audio)
        return entry
    written, entry = typed(entry), entry_of(cut)
    if written.start is not None and (written.start, written.duration) != (cut.start_s, cut.duration_s):
        entry["supervisions"] = _supervisions_within(cut, entry, cut.start_s - written.start)
    if not cut.is_rendered:
        sources = entry["recording"]["sources"]
        if (span := spans_of(written)[0]).info == cut.info or (span.is_command and len(sources) > 1):
            own = sources[0] if len(sources) == 1 else None  # Several were located with the entry.
            if own:
                set_address(entry, own, cut.audio)
        else:
            replace_recording(entry, fresh["recording"], fresh["channel"], cut.audio)
        entry = {"channel": fresh["channel"], "type": fresh["type"]} | entry
    _add_known_fields(cut, entry, fresh)
    return entry


def replace_recording(entry: RawEntry, recording: RawEntry, channel: int | list[int], address: str) -> None:
    """The cut's audio is now these channels of this recording, which keeps the id of the old one."""
    name = entry.get("recording", recording)["id"]
    heard = {each.id for each in overlapping(typed(entry), entry["duration"])}
    said = [each for each in entry.get("supervisions") or () if each["id"] in heard]
    entry.update(on_channels(channel), recording=recording | {"id": name})
    entry["supervisions"] = [each | {"recording_id": name, "channel": channel} for each in said]
    set_address(entry, entry["recording"]["sources"][0], address)


def _supervisions_within(cut: Cut, entry: RawEntry, shift_s: float) -> list[RawEntry]:
    """For a cut that was clipped to the end of its file, or is a piece of a long one and so has no words."""
    assert cut.duration_s is not None
    kept = []
    for each in entry.get("supervisions") or ():
        start_s = float(each["start"]) - shift_s
        start_s, end_s = max(start_s, 0.0), min(start_s + float(each["duration"]), cut.duration_s)
        if start_s < end_s:
            fields = {key: value for key, value in each.items() if cut.text or key not in ("text", "alignment")}
            kept.append(fields | {"start": round(start_s, 8), "duration": round(end_s - start_s, 8)})
    return kept


def _add_known_fields(cut: Cut, entry: RawEntry, fresh: RawEntry) -> None:
    """What --language gave, and the group that stands for a lost folder."""
    while entry.get("tracks"):
        entry = next((track["cut"] for track in entry["tracks"] if "sampling_rate" not in track["cut"]), {})
    if "recording" not in entry:
        return
    if cut.speaker_group:
        entry["custom"] = (entry.get("custom") or {}) | fresh["custom"]
    if cut.language:
        whole = {"id": cut.id, "recording_id": entry["recording"]["id"], "start": 0.0, "duration": entry["duration"]}
        entry["supervisions"] = entry.get("supervisions") or [whole | {"channel": entry.get("channel", 0)}]
        for each in entry["supervisions"]:
            each["language"] = each.get("language") or cut.language
