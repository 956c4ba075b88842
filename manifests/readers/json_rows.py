"""NeMo's JSON lines, and any others that name an audio file under one of the usual keys."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from manifests.readers.columns import RowReader, candidates
from manifests.readers.options import ReadOptions
from zipssl.data.cut import Cut
from zipssl.data.json_files import decode, entries

_DECODER = msgspec.json.Decoder(dict[str, Any])


def read_json_rows(path: Path, options: ReadOptions) -> Iterator[Cut]:
    file, locator = options.file(path), options.locator(path)
    reader = RowReader(file, options.allow_commands)

    @lru_cache(64)
    def names_of(keys: tuple[str, ...]) -> dict[str, str]:
        names = {role: keys[places[0]] for role, places in candidates(keys, options.columns).items()}
        if "start" not in names and names.get("duration", "").lower() == "length":
            del names["duration"]  # As likely to count words or samples.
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
        cut = reader.cut(row, names, line)
        if not cut.is_command:
            cut.audio = locator.find(cut.audio)
        yield cut
