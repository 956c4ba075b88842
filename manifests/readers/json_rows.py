"""NeMo's JSON lines, SpeechBrain's object of utterances, and any other JSON that names audio under a usual key."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import msgspec

from manifests.readers.columns import find_roles
from manifests.readers.context import ReadContext
from manifests.readers.rows import Entry, read_entries
from manifests.splits import split_of
from zipssl.data.cut import Cut
from zipssl.data.json_files import decode, entries

_DECODER = msgspec.json.Decoder(dict[str, object])


def read_json_rows(path: Path, context: ReadContext) -> Iterator[Cut]:
    file = context.read(path)

    @lru_cache(64)
    def names_of(keys: tuple[str, ...]) -> dict[str, str]:
        names = {role: keys[places[0]] for role, places in find_roles(keys, context.columns).items()}
        if "start" not in names and names.get("duration", "").lower() == "length":
            del names["duration"]  # It may count words or samples instead of seconds.
        return names

    def utterances(value: object, outer: dict[str, object]) -> Iterator[dict[str, object]]:
        """The objects that name audio, at any depth. The key above one is its id, and a key further up its split.

        A recording that has a list of segments gives an object for each.
        """
        if isinstance(value, list):
            for item in value:
                yield from utterances(item, {key: outer[key] for key in outer.keys() & {"split"}})
        elif isinstance(value, dict):
            entry = {key: item for key, item in value.items() if item is not None}
            if (key := names_of(tuple(entry)).get("path")) is None:
                for key, item in entry.items():
                    holds_audio = isinstance(item, dict) and "path" in names_of(tuple(item))
                    yield from utterances(item, outer | ({"id": key} if holds_audio else _named_split(key)))
                return
            if isinstance(audio := entry[key], dict):  # Hugging Face's Audio feature, or SpeechBrain's file and times.
                entry = {name: item for name, item in (entry | audio).items() if not isinstance(item, dict | None)}
            names = names_of(tuple(entry))
            entry = {role: item for role, item in outer.items() if role not in names} | entry
            segments = None if "text" in names else entry.pop("segments", None) or entry.pop("utterances", None)
            if not isinstance(segments, list):
                yield entry
                return
            own = {names.get("id", "id"), names.get("duration")}  # These describe the whole recording.
            shared = {key: item for key, item in entry.items() if key not in own}
            for segment in segments:
                if isinstance(segment, dict):  # Whisper numbers the segments of each recording from 0.
                    fields = {key: item for key, item in segment.items() if key != "id" or isinstance(item, str)}
                    yield from utterances(shared | fields, {})

    def as_entry(line: int, fields: dict[str, object]) -> Entry:
        names = names_of(tuple(fields))
        cells = {key: item for key, item in fields.items() if isinstance(item, str)}
        for role, key in names.items():
            if isinstance(value := fields[key], list | dict) and role not in ("channel", "split", "language"):
                raise file.error(line, f"{key} holds several values.", "Give one, or choose a key with --columns.")
            cells[key] = f"{value:.8f}" if isinstance(value, float) else str(value)
        return Entry(line, cells, names)

    values = ((line, decode(_DECODER, text, file, line)) for line, text in entries(file))
    found = (as_entry(line, fields) for line, value in values for fields in list(utterances(value, {})) or [{}])
    return read_entries(found, file, context)


def _named_split(key: str) -> dict[str, object]:
    return {"split": key} if split_of(key) else {}
