"""WebDataset: a tar in which the files of a sample share their name up to its first dot. Nothing is unpickled."""

from collections.abc import Iterator
from pathlib import Path

from manifests.ledger import Item, Reason
from manifests.readers.context import ReadContext
from manifests.readers.members import Listed, is_audio_member, list_tar, sample_cut
from manifests.splits import split_of_path
from zipssl.data.cut import Cut, file_stem
from zipssl.data.lhotse_format import parse_raw
from zipssl.data.text_files import TextFile
from zipssl.storage.address import without_place

_BINARY_FIELDS = (
    *("pyd", "pickle", "pkl", "pth", "pt", "npy", "npz", "ten", "tb", "mp", "msgpack", "cbor", "gz"),
    *("jpg", "jpeg", "png", "webp"),
)


def read_webdataset(container: str, context: ReadContext) -> Iterator[Cut]:
    """A sample's files need not be neighbours, as they are not in a tar of a folder."""
    audio: list[Listed] = []
    fields: dict[str, dict[str, Listed]] = {}
    for listed in list_tar(container, context):
        name = listed.member.name
        if name.rpartition("/")[2].startswith(".") or "__MACOSX" in name:
            continue
        if is_audio_member(name):
            audio.append(listed)
        elif listed.content is not None and name.rpartition(".")[2].lower() not in _BINARY_FIELDS:
            key, field = _key_and_field(name)
            fields.setdefault(key, {})[field] = listed
    unused = dict(fields)
    for listed in audio:
        name, place = listed.member.name, f"{container}/{listed.member.name}"
        key, field = _key_and_field(name)
        unused.pop(key, None)
        values = _values(fields.get(key, {}), field.rpartition(".")[0], context)
        cut = sample_cut(str(listed.member), values, place, context)
        cut.id = cut.id if "id" in context.columns else file_stem(name)
        cut.split = cut.split or split_of_path(name.split("/")[:-1])
        yield listed.measured(cut)
    for listed in (listed for sample in unused.values() for listed in sample.values()):
        context.ledger.record(Item.TEXT_FILE, without_place(str(listed.member)), Reason.NO_AUDIO)


def _key_and_field(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    key, _, field = base.partition(".")
    return folder + slash + key, field


def _values(sample: dict[str, Listed], infix: str, context: ReadContext) -> dict[str, object]:
    """`infix` is the `mic1` of `a.mic1.wav`. If some fields have it too, the others belong to other audio."""
    own = {field.removeprefix(f"{infix}."): each for field, each in sample.items() if field.startswith(f"{infix}.")}
    values: dict[str, object] = {}
    for field, listed in (own or {f: each for f, each in sample.items() if not (infix and "." in f)}).items():
        path = Path(without_place(str(listed.member)))
        file = TextFile(path, context.settings.encoding or "UTF-8", listed.content)
        if b"\1" in (listed.content or b"") and not file.head().replace("\n", "").isprintable():
            continue
        text = "\n".join(line for _, line in file.lines())
        if field.lower().endswith("json") and text.lstrip().startswith("{"):
            values = parse_raw(text, file, 0) | values
        else:
            values["txt" if field.lower() in ("lab", "normalized.txt") else field] = text
    return values
