"""WebDataset: a tar in which the files of a sample share their name up to its first dot. Nothing is unpickled."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from manifests.ledger import Item, Reason
from manifests.readers.columns import find_roles
from manifests.readers.context import ReadContext
from manifests.readers.members import Listed, is_audio_member, list_tar, sample_cut
from manifests.splits import split_of_path
from zipssl.data.cut import Cut, file_stem
from zipssl.data.lhotse_format import parse_raw
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.storage.address import without_place

_Owner = tuple[str, str]  # a sample's key, and the `mic1` of `a.mic1.wav`
_BINARY_FIELDS = (
    *("pyd", "pickle", "pkl", "pth", "pt", "npy", "npz", "ten", "tb", "mp", "msgpack", "cbor", "gz"),
    *("jpg", "jpeg", "png", "webp"),
)


def read_webdataset(container: str, context: ReadContext) -> Iterator[Cut]:
    """A sample's files need not be neighbours, as they are not in a tar of a folder."""
    audio: list[Listed] = []
    unused: dict[str, Listed] = {}
    for listed in list_tar(container, context):
        name = listed.member.name
        if name.rpartition("/")[2].startswith(".") or "__MACOSX" in name:
            continue
        if is_audio_member(name):
            audio.append(listed)
        elif listed.content is not None and name.rpartition(".")[2].lower() not in _BINARY_FIELDS:
            unused[name] = listed
    owners = [_owner_of_audio(listed.member.name) for listed in audio]
    fields = _by_owner(unused.values(), set(owners))
    for listed, (key, infix) in zip(audio, owners, strict=True):
        name, place = listed.member.name, f"{container}/{listed.member.name}"
        # A field with a dot may belong to audio that is lost, so only the others are shared.
        own = fields.get((key, infix)) or {f: each for f, each in fields.get((key, ""), {}).items() if "." not in f}
        for each in own.values():
            unused.pop(each.member.name, None)
        cut = sample_cut(str(listed.member), _values(own, context), place, context)
        cut.id = cut.id if "id" in context.columns else file_stem(name)
        cut.split = cut.split or split_of_path(name.split("/")[:-1])
        yield listed.measured(cut)
    for listed in unused.values():
        context.ledger.record(Item.TEXT_FILE, without_place(str(listed.member)), Reason.NO_AUDIO)


def _key_and_field(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    key, _, field = base.partition(".")
    return folder + slash + key, field


def _owner_of_audio(name: str) -> _Owner:
    key, field = _key_and_field(name)
    infix = field.rpartition(".")[0]
    return key, "" if infix == "audio" else infix


def _by_owner(texts: Iterable[Listed], owners: set[_Owner]) -> dict[_Owner, dict[str, Listed]]:
    """Each field goes to the audio whose name it shares most of, and is named by the rest."""
    fields: dict[_Owner, dict[str, Listed]] = {}
    for listed in texts:
        key, field = _key_and_field(listed.member.name)
        infix = field.rpartition(".")[0]
        while infix and (key, infix) not in owners:
            infix = infix.rpartition(".")[0]
        fields.setdefault((key, infix), {})[field.removeprefix(f"{infix}.")] = listed
    return fields


def _values(sample: dict[str, Listed], context: ReadContext) -> dict[str, object]:
    values: dict[str, object] = {}
    for field, listed in sample.items():
        path, name = Path(without_place(str(listed.member))), _column_name(field, context)
        file = TextFile(path, context.settings.encoding or "UTF-8", listed.content)
        if b"\1" in (listed.content or b"") and not file.head().replace("\n", "").isprintable():
            continue
        try:
            text = "\n".join(line for _, line in file.lines())
        except UserError:
            if field.lower().endswith("json") or find_roles([name], context.columns):
                raise
            continue  # binary, under an extension that we do not know
        if field.lower().endswith("json") and text.lstrip().startswith("{"):
            values = parse_raw(text, file, 0) | values
        else:
            values[name] = text
    return values


def _column_name(field: str, context: ReadContext) -> str:
    """`a.transcript.txt` is the column `transcript`, and `a.wav.txt` is as `a.txt`."""
    if field.lower() in ("lab", "normalized.txt"):
        return "txt"
    if not field.endswith(".txt") or find_roles([field], context.columns):
        return field
    roles = find_roles([name := field.removesuffix(".txt")], context.columns)
    return "txt" if "path" in roles else name if roles else field
