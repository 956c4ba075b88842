"""NeMo's JSON lines, and any others that name an audio file under one of the usual keys."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import msgspec

from manifests.readers.columns import RowReader, find_roles
from manifests.readers.context import ReadContext
from zipssl.data.cut import Cut
from zipssl.data.json_files import decode, entries

_DECODER = msgspec.json.Decoder(dict[str, object])


def read_json_rows(path: Path, context: ReadContext) -> Iterator[Cut]:
    reader = RowReader(file := context.file(path))

    @lru_cache(64)
    def names_of(keys: tuple[str, ...]) -> dict[str, str]:
        names = {role: keys[places[0]] for role, places in find_roles(keys, context.columns).items()}
        if "start" not in names and names.get("duration", "").lower() == "length":
            del names["duration"]  # It may count words or samples instead of seconds.
        return names

    for line, text in entries(file):
        entry = decode(_DECODER, text, file, line)
        names = names_of(tuple(entry))
        row = {}
        for role, key in names.items():
            value = entry[key]
            if isinstance(value, dict) and role == "path":  # Hugging Face's Audio feature.
                value = value.get("path")
            if isinstance(value, list | dict) and role != "channel":
                raise file.error(line, f"{key} holds several values.", "Give one, or choose a key with --columns.")
            if value is not None:
                row[role] = f"{value:.8f}" if isinstance(value, float) else str(value)
        yield reader.cut(row, names, line)
