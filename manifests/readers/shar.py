"""lhotse's Shar: for each shard a file of cuts, a tar of their audio, and a file for each further field."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from manifests.mirror import unmirrored
from manifests.readers.context import ReadContext
from manifests.readers.lhotse_manifests import cuts_of_entry
from manifests.readers.members import list_tar
from zipssl.data.cut import Cut
from zipssl.data.json_files import entries
from zipssl.data.lhotse_format import parse_entry, parse_raw
from zipssl.data.lhotse_sources import set_address, to_json
from zipssl.errors import UserError

Shard = dict[str, str]  # for each field, the name of its file
_NAME = re.compile(r"([^.]+)((?:\..+?)??)\.(jsonl|tar)(?:\.gz)?")


def find_shards(names: Iterable[str]) -> list[Shard]:
    """Those that have cuts and audio. If there are any, also those that have lost one of the two."""
    shards: dict[str, Shard] = {}
    for match in filter(None, map(_NAME.fullmatch, names)):
        field, number, form = match.groups()
        if (field, form) in (("cuts", "jsonl"), ("recording", "tar")) or (
            number and field not in ("cuts", "recording")
        ):
            shards.setdefault(number, {})[field] = match[0]
    whole = [shard for shard in shards.values() if {"cuts", "recording"} <= shard.keys()]
    halves = [each for number, each in shards.items() if number and ("cuts" in each) != ("recording" in each)]
    return whole and whole + halves


def shard_of(path: Path) -> Shard | None:
    """The shard whose cuts or audio this file is."""
    if not path.name.startswith(("cuts.", "recording.")):
        return None
    return _shards_by_file(os.path.abspath(path.parent), path.parent.stat().st_mtime_ns).get(path.name)


@lru_cache(4)
def _shards_by_file(folder: str, _modified_ns: int) -> dict[str, Shard]:
    return {name: shard for shard in find_shards(os.listdir(folder)) for name in shard.values()}


def read_shar(path: Path, context: ReadContext) -> Iterator[Cut]:
    shard = shard_of(path) or {}
    if missing := {"cuts", "recording"} - shard.keys():
        raise UserError(
            f"{path} is part of a Shar shard that has no {min(missing)} file.", "Restore it, or remove both."
        )
    tar = unmirrored(os.path.abspath(path.with_name(shard["recording"])))
    listing = list_tar(tar, context, reads=not context.settings.trust_manifests)
    parts = ((listed.member.name.rpartition("."), listed) for listed in listing)
    audio = {name: listed for (name, _, form), listed in parts if form not in ("json", "nometa", "nodata")}
    file, added = context.read(path.with_name(shard["cuts"]), is_lhotse=True), _added_fields(path, shard, context)
    for line, text in entries(file):
        typed, entry = parse_entry(text, file, line), parse_raw(text, file, line)
        if more := added.get(str(typed.id)):
            entry["custom"] = (entry.get("custom") or {}) | more
        listed = None
        if typed.recording and [source.type for source in typed.recording.sources] == ["shar"]:
            if (listed := audio.get(str(typed.id))) is None:
                raise file.error(line, f"{tar} has no audio for cut {typed.id}.", "Write the shard again.")
            set_address(entry, entry["recording"]["sources"][0], str(listed.member))
        for cut in cuts_of_entry(to_json(entry), file, line, context):
            cut.line, cut.recording_id = 0, str(typed.recording.id) if typed.recording else None
            yield listed.measured(cut) if listed and not cut.is_rendered else cut


def _added_fields(path: Path, shard: Shard, context: ReadContext) -> dict[str, dict[str, object]]:
    """By cut id. Arrays and further recordings, which are in tars, are not read."""
    added: dict[str, dict[str, object]] = {}
    for field, name in shard.items():
        if field != "cuts" and ".jsonl" in name:
            file = context.read(path.with_name(name), is_lhotse=True)
            for row in (parse_raw(text, file, line) for line, text in entries(file)):
                if row.get(field) is not None:
                    added.setdefault(str(row.get("cut_id")), {})[field] = row[field]
    return added
