"""The manifest dir of the cuts that were kept."""

import filecmp
import gzip
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypedDict, cast

import msgspec

from finetune.pseudolabelling.shards import Label
from zipssl.data.corpus import Corpus, cuts_path_of, find_test_sets
from zipssl.data.cut import Cut
from zipssl.data.text_files import TextFile
from zipssl.files import atomic_write


class _Track(TypedDict):
    cut: "_Entry"


class _Entry(TypedDict, total=False):
    """The fields of a lhotse cut that are read or replaced. All others are copied."""

    duration: float
    channel: int | list[int]
    recording: dict[str, object]
    supervisions: list[dict[str, object]]
    tracks: list[_Track]


def write_manifests(out: Path, corpus: Corpus, kept: Mapping[str, tuple[int, Label]], teacher: str) -> None:
    """`kept` gives a row and a label by cut id. The held-out sets are copied, so that `out` serves by itself."""
    source = corpus.cuts_path.parent
    for path in filter(Path.is_file, [cuts_path_of(source, "dev"), *find_test_sets(source).values()]):
        entries = Corpus.open(path).entries() if any(TextFile(path).lines()) else ()
        _write(out / path.name, (entry for _, entry in entries))
    train = (
        _labelled(cast(_Entry, entry), corpus.cut(kept[cut_id][0]), kept[cut_id][1], teacher)
        for cut_id, entry in corpus.entries()
        if cut_id in kept
    )
    _write(cuts_path_of(out, "train"), train)


def _labelled(entry: _Entry, cut: Cut, label: Label, teacher: str) -> _Entry:
    """A mixed cut has no supervisions of its own, so its first track carries the text."""
    parts = list(_recorded_parts(entry))
    for part in parts:
        part["supervisions"] = []
    first = parts[0]
    span = {"recording_id": first["recording"]["id"], "start": 0.0, "duration": first["duration"]}
    said = {"channel": first.get("channel"), "text": label.text, "speaker": cut.speaker, "language": cut.language}
    custom = {"model_labelled": teacher, "confidence": label.confidence}
    first["supervisions"] = [
        {"id": cut.id, **span, **{k: v for k, v in said.items() if v is not None}, "custom": custom}
    ]
    return entry


def _recorded_parts(entry: _Entry) -> Iterator[_Entry]:
    if entry.get("recording"):
        yield entry
    for track in entry.get("tracks") or ():
        yield from _recorded_parts(track["cut"])


def _write(path: Path, entries: Iterable[object]) -> None:
    """An unchanged file is left alone, since its index and cached features go by its time."""
    staged = path.with_name(f".{path.name}.new")
    with atomic_write(staged) as file, gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
        packed.writelines(msgspec.json.encode(entry) + b"\n" for entry in entries)
    if path.exists() and filecmp.cmp(staged, path, shallow=False):
        staged.unlink()
    else:
        staged.replace(path)
