"""The audio sources of a lhotse entry, at any depth: which are allowed, and the address of each."""

import re
from collections.abc import Callable, Iterator
from typing import Any  # noqa: TID251

import msgspec

from zipssl.data.cut import CommandRefused, where
from zipssl.data.text_files import TextFile
from zipssl.storage.address import Member, as_member, without_place
from zipssl.urls import is_url, refuse_secrets

RawEntry = dict[str, Any]  # an object of lhotse's JSON, with whatever fields it has
# lhotse reads `shard.tar/name` by searching the tar, and its sources take no other field. So the cut's custom has this.
TAR_RANGE = "tar_range"
_TRANSFORMS = (
    *("Resample", "Speed", "Tempo", "Volume", "ReverbWithImpulseResponse", "LoudnessNormalization"),
    *("Narrowband", "Compress", "Clipping", "DereverbWPE"),
)
_NOT_AUDIO = ("custom", "supervisions", "features")
_MAY_RUN_OR_LEAK = re.compile(r'"command"|pipe:|:\\?/\\?/[^"]*[@?]|\\u00[2-7]')


def needs_vetting(text: str) -> bool:
    """A quick test that most plain cuts pass."""
    return bool(_MAY_RUN_OR_LEAK.search(text))


def vet(entry: RawEntry, file: TextFile, line: int, allow_commands: bool) -> None:
    """Refuse commands and credentials anywhere, as the entry is copied, and whatever else lhotse must not be given."""
    for each in _objects(entry, ()):
        if not allow_commands and (command := command_of(each)) is not None:
            raise CommandRefused(where(file.path, line), command)
        for key, value in each.items():
            if key == "storage_path" and str(value).startswith("pipe:"):
                raise file.error(line, "stored features are the output of a command.", "Remove them from the cut.")
            is_audio = key == "source" and each.keys() >= {"type", "channels"}
            if (is_audio or key == "storage_path") and is_url(str(value)):
                refuse_secrets(value)
    for each in _objects(entry, _NOT_AUDIO):
        transforms = each.get("transforms") or []
        for transform in transforms if isinstance(transforms, list) else [transforms]:
            if (name := transform.get("name") if isinstance(transform, dict) else transform) not in _TRANSFORMS:
                remedy = "Store the result as files, with CutSet.save_audios."
                raise file.error(line, f"the transform {name!r} is not one of lhotse's own.", remedy)
    for _, source in sources_in(entry):
        check_type(source.get("type") if isinstance(source.get("source"), str) else None, file, line)


def check_type(kind: object, file: TextFile, line: int) -> None:
    if kind == "shar":
        raise file.error(line, "the cut's audio is in a Shar archive.", "Give its folder to `zipssl prepare`.")
    if kind not in ("file", "url", "command"):
        cause = f"the cut's audio is of type {kind!r}, and only files are read, from a disk or a URL."
        raise file.error(line, cause, "Store the audio as files, for example with CutSet.save_audios.")


def command_of(source: RawEntry) -> str | None:
    kind, text = source.get("type"), source.get("source")
    if not isinstance(text, str):
        return None
    if kind == "url" and text.startswith("pipe:"):
        return text.removeprefix("pipe:")
    return text if kind == "command" else None


def commands_in(entry: RawEntry) -> list[tuple[RawEntry, str]]:
    """Each source that is a command, also in a field that is never loaded."""
    return [(each, command) for each in _objects(entry, ()) if (command := command_of(each)) is not None]


def sources_in(entry: RawEntry) -> Iterator[tuple[RawEntry | None, RawEntry]]:
    """Each source that the cut's audio may draw on, with its cut if it is that cut's only one."""
    owners = {}
    for each in _objects(entry, _NOT_AUDIO):
        owners[id(each.get("recording"))] = each
        sources = each["sources"] if isinstance(each.get("sources"), list) else []
        for source in sources:
            yield owners.get(id(each)) if len(sources) == 1 else None, source if isinstance(source, dict) else {}


def address_of(owner: RawEntry | None, source: RawEntry) -> str:
    custom = owner and owner.get("custom")
    return with_range(source["source"], custom.get(TAR_RANGE) if isinstance(custom, dict) else None)


def with_range(written: str, tar_range: object) -> str:
    match tar_range:
        case [int(start), int(size)] if ".tar/" in written and not as_member(written):
            stem, _, name = written.partition(".tar/")
            return str(Member(stem + ".tar", "tar", (start, size), name))
    return written


def set_address(owner: RawEntry | None, source: RawEntry, address: str) -> None:
    """In a form that lhotse can load too, where there is one."""
    member = as_member(address)
    if (
        owner is not None
        and member
        and member.kind == "tar"
        and with_range(without_place(address), [*member.where]) == address
    ):
        owner["custom"] = (owner.get("custom") or {}) | {TAR_RANGE: list(member.where)}
        address = without_place(address)
    source.update(type="url" if is_url(address) else "file", source=address)


def relocate(entry: RawEntry, locate: Callable[[str], str]) -> RawEntry:
    """Change the address of each source, in place."""
    for owner, source in list(sources_in(entry)):
        if command_of(source) is None:
            set_address(owner, source, locate(address_of(owner, source)))
    return entry


def audio_only(entry: RawEntry) -> RawEntry:
    """In place, drop what loading the audio does not need."""
    for owner, source in list(sources_in(entry)):
        source["source"] = address_of(owner, source)
    for each in _objects(entry, _NOT_AUDIO):
        for key in _NOT_AUDIO:
            each.pop(key, None)
    return entry


def to_json(entry: RawEntry) -> str:
    return msgspec.json.encode(entry).decode()


def _objects(value: object, skipped_keys: tuple[str, ...]) -> Iterator[RawEntry]:
    """Every object in a JSON value, each before those inside it."""
    if isinstance(value, dict):
        yield value
        value = [item for key, item in value.items() if key not in skipped_keys]
    for item in value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            yield from _objects(item, skipped_keys)
