"""Build the index of a cuts file in one streaming pass and an external sort."""

import hashlib
import os
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from zipssl.audio.io import to_samples
from zipssl.data.cut import Cut, hash_text, speaker_group_of
from zipssl.data.json_files import entries
from zipssl.data.lhotse_format import entry_of, parse_entry, to_cut
from zipssl.data.lhotse_sources import audio_only, to_json
from zipssl.data.sorting import DiskTable
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.files import atomic_write, write_json
from zipssl.messages import progress

FORMAT_VERSION = 3
HEADER_FILE = "index.json"
RECORDS_FILE = "records.bin"
COLUMNS = {
    "num_samples": "<i8",
    "id_hashes": "<u8",
    "speakers": "<u8",
    "has_text": "?",
    "offsets": "<u8",
    "sizes": "<u4",
}
_DECODER = msgspec.msgpack.Decoder(Cut)


def build_index(cuts_path: Path, folder: Path) -> None:
    """Fill the empty `folder`. Paths are stored as written, so the index stays right when the corpus moves."""
    file = TextFile(cuts_path)
    with DiskTable(folder, *COLUMNS) as rows, atomic_write(folder / RECORDS_FILE) as records:
        hash_speaker, offset = lru_cache(1)(hash_text), 0
        for line, text in progress(entries(file), f"Indexing {cuts_path.name}", None):
            cut = to_cut(parse_entry(text, file, line), text, file, line)
            cut.labels, cut.entry = None, to_json(audio_only(entry_of(cut))) if cut.is_rendered else None
            speaker = hash_speaker(cut.speaker or "folder:" + speaker_group_of(cut))
            size = records.write(msgspec.msgpack.encode(cut))
            rows.append(to_samples(cut.duration_s or 0.0), hash_text(cut.id), speaker, bool(cut.text), offset, size)
            offset += size
        records.flush()
        if len(rows) == 0:
            raise UserError(
                f"{cuts_path} holds no cuts.",
                "Run `python -m manifests.prepare`; training needs a dev set, from --dev or a --dev-fraction above 0.",
            )
        _refuse_duplicate_ids(rows, records.name, file, folder)
        header = {"format_version": FORMAT_VERSION, "num_cuts": len(rows), "fingerprint": _write_columns(rows, folder)}
        write_json(folder / HEADER_FILE, header | {"records_bytes": offset})


def read_record(descriptor: int, offset: int, size: int) -> Cut:
    return _DECODER.decode(os.pread(descriptor, size, offset))


def _refuse_duplicate_ids(rows: DiskTable, records_path: str, file: TextFile, folder: Path) -> None:
    with DiskTable(folder, "id_hash", "offset", "size") as ids, open(records_path, "rb") as records:
        for block in rows.blocks():
            ids.extend(block["id_hashes"], block["offsets"], block["sizes"])
        for pair in ids.sorted_repeats():
            first, second = (read_record(records.fileno(), *side[0].item()[1:]) for side in pair)
            raise file.error(
                second.line,
                f"the cut id {second.id} is a duplicate of {first.id} on line {first.line}.",
                "Give each cut its own id. `python -m manifests.check` lists all faults and can write a clean copy.",
            )


def _write_columns(rows: DiskTable, folder: Path) -> str:
    """Returns the corpus's fingerprint: a hash of its ids and lengths."""
    digest = hashlib.blake2b(digest_size=16)
    with ExitStack() as stack:
        files = {name: stack.enter_context(atomic_write(folder / f"{name}.bin")) for name in COLUMNS}
        for block in rows.sorted_blocks():
            for name, dtype in COLUMNS.items():
                files[name].write(block[name].astype(dtype).tobytes())
            digest.update(np.stack([block["num_samples"], block["id_hashes"]], axis=1).astype("<u8").tobytes())
    return digest.hexdigest()
