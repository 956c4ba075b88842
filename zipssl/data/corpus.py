"""A cuts file as the stages read it: memory-mapped columns, and any cut's text and audio by row."""

import json
import os
import shutil
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from zipssl.audio.io import read_audio
from zipssl.data.cut import Cut, hash_text
from zipssl.data.index import COLUMNS, FORMAT_VERSION, HEADER_FILE, RECORDS_FILE, build_index, read_record
from zipssl.data.json_files import entries
from zipssl.data.lhotse_audio import load_rendered
from zipssl.data.lhotse_format import parse_raw, plain_parts
from zipssl.data.lhotse_sources import relocate
from zipssl.data.locate import Relocation
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError
from zipssl.files import file_lock
from zipssl.storage.address import split_container, without_place
from zipssl.storage.content import stamp_of
from zipssl.storage.remote import expect_objects
from zipssl.urls import as_path, is_url

_ROWS_SCANNED, _MAX_SPEAKERS_SAMPLED, _ROWS_SAMPLED = 1 << 18, 4096, 256


def cuts_path_of(manifest_dir: Path | str, split: str) -> Path:
    return Path(manifest_dir) / f"cuts_{split}.jsonl.gz"


def find_test_sets(manifest_dir: Path) -> dict[str, Path]:
    """The cuts file of each test set, in order, by its split: "test" or "test_NAME"."""
    paths = sorted(manifest_dir.glob("cuts_test*.jsonl.gz"))
    return {path.name.removeprefix("cuts_").removesuffix(".jsonl.gz"): path for path in paths}


class Corpus:
    """Rows are sorted by (length, hash of id), so the order of the manifest changes nothing."""

    def __init__(self, cuts_path: Path, index_dir: Path) -> None:
        self.cuts_path = cuts_path
        self.index_dir = index_dir
        header = json.loads((index_dir / HEADER_FILE).read_text())
        self.fingerprint: str = header["fingerprint"]

        def column(name: str) -> np.ndarray:
            # A plain view: indexing the np.memmap subclass is several times slower.
            return np.asarray(np.memmap(index_dir / f"{name}.bin", COLUMNS[name], "r", shape=(header["num_cuts"],)))

        self.num_samples = column("num_samples")
        self.id_hashes = column("id_hashes")
        self.speakers = column("speakers")
        self.has_text = column("has_text")
        self._offsets = column("offsets")
        self._sizes = column("sizes")
        if (index_dir / RECORDS_FILE).stat().st_size != header["records_bytes"]:
            raise ValueError("the index is damaged")
        self._records = os.open(index_dir / RECORDS_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._records)
        # A cut of each speaker or folder finds a small corpus that moved apart from the rest.
        step = 1 + len(self) // _ROWS_SCANNED
        rows = step * np.unique(self.speakers[::step], return_index=True)[1][:_MAX_SPEAKERS_SAMPLED]
        rows = np.union1d(rows, np.linspace(0, len(self) - 1, _ROWS_SAMPLED, dtype=int))
        sample = [part for row in rows for part in plain_parts(self.cut(row))]
        every = (part for row in range(len(self)) for part in plain_parts(self.cut(row)))
        self._relocation = Relocation(cuts_path, sample, every)
        expect_objects(split_container(part.audio)[0] for part in sample if is_url(part.audio))

    @classmethod
    def open(cls, cuts_path: Path | str) -> "Corpus":
        """Open a lhotse cuts file. The first process to do so builds the index, while any others wait."""
        if not os.path.isfile(cuts_path):
            raise UserError(f"The cuts file {cuts_path} does not exist.", "Make it with `python -m manifests.prepare`.")
        cuts_path = Path(cuts_path).absolute()
        index_dir = _index_dir(cuts_path)
        with suppress(OSError, ValueError, KeyError):  # An absent or damaged index is built again.
            return cls(cuts_path, index_dir)
        with file_lock(index_dir.parent / "lock"):
            with suppress(OSError, ValueError, KeyError):
                return cls(cuts_path, index_dir)
            for stale in filter(Path.is_dir, index_dir.parent.iterdir()):
                # Another release's index of the same cuts may be in use by a run.
                if stale == index_dir or stale.name.partition("-")[2] != index_dir.name.partition("-")[2]:
                    shutil.rmtree(stale, ignore_errors=True)
            (unfinished := index_dir.with_name("unfinished")).mkdir()
            try:
                build_index(cuts_path, unfinished)
                return cls(cuts_path, unfinished.rename(index_dir))
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)

    @classmethod
    def of_split(cls, manifest_dir: Path | str, split: str) -> "Corpus":
        path = cuts_path_of(manifest_dir, split)
        if not path.is_file():
            raise UserError(
                f"There are no {split} cuts in {manifest_dir}: {path.name} is missing.",
                "Run `python -m manifests.prepare YOUR_CORPUS` first, or point --manifest-dir at its output.",
            )
        return cls.open(path)

    def __len__(self) -> int:
        return len(self.num_samples)

    def cut_id(self, row: int) -> str:
        return self.cut(row).id

    def text(self, row: int) -> str | None:
        return self.cut(row).text

    def audio_path(self, row: int) -> Path:
        """For messages. A member of an archive is named as if that were a folder."""
        return as_path(without_place(self._relocation.path_of(self.cut(row).audio)))

    def audio_stamp(self, row: int) -> int:
        """Changes with the cut's files, and is 0 if one is missing."""
        stamps = [stamp_of(self._relocation.path_of(each.audio)) for each in plain_parts(self.cut(row))]
        return sum(stamps, 1) % (2**32 - 1) + 1 if all(stamps) else 0

    def entries(self) -> Iterator[tuple[str, dict[str, object]]]:
        """Each cut's id and whole lhotse entry, in the file's order, with paths that are valid from any folder."""
        file = TextFile(self.cuts_path)
        for line, text in entries(file):
            entry = relocate(parse_raw(text, file, line), self._relocation.path_of)
            yield str(entry["id"]), entry

    def load_audio(self, row: int, *, keep_int16: bool = False) -> np.ndarray:
        """Exactly `num_samples[row]` float32 samples at 16 kHz. For `keep_int16`, see `read_audio`."""
        cut = self.cut(row)
        if cut.is_rendered:
            return load_rendered(cut, self._relocation.path_of)
        audio = self._relocation.path_of(cut.audio)
        return read_audio(audio, cut.start_s, cut.duration_s, cut.channel, keep_int16=keep_int16)

    def cut(self, row: int) -> Cut:
        return read_record(self._records, int(self._offsets[row]), int(self._sizes[row]))


def _index_dir(cuts_path: Path) -> Path:
    """Named after the file's size and time, so that a changed manifest gets a new index."""
    status = cuts_path.stat()
    name = f"v{FORMAT_VERSION}-{status.st_size}-{status.st_mtime_ns}"
    beside = cuts_path.with_name(f".{cuts_path.name}.index")
    if (beside / name).is_dir() or os.access(beside if beside.exists() else cuts_path.parent, os.W_OK):
        return beside / name
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "zipssl" / "index" / f"{hash_text(str(cuts_path)):016x}" / name
