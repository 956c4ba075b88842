"""The named corpora of a command."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from zipssl.data.corpus import Corpus, cuts_path_of
from zipssl.data.mix_settings import MAIN
from zipssl.data.text_files import TextFile
from zipssl.errors import AudioError, UserError
from zipssl.messages import format_examples

_DEV_CUTS_COMPARED, _DEV_CUTS_HEARD = 5000, 16


def has_dev(manifest_dir: Path) -> bool:
    path = cuts_path_of(manifest_dir, "dev")
    return path.exists() and bool(TextFile(path).head().strip())


class Corpora:
    """In order of name, so that the order of the flags changes nothing. One dev set among them is enough."""

    def __init__(self, manifest_dirs: Mapping[str, Path], notes: list[str]) -> None:
        self.dirs, self._notes = dict(sorted(manifest_dirs.items())), notes
        self.train = {name: Corpus.of_split(folder, "train") for name, folder in self.dirs.items()}
        with_dev = [name for name, folder in self.dirs.items() if has_dev(folder)] or list(self.dirs)
        self.dev: dict[str, Corpus] = {}
        for name in sorted(with_dev, key=lambda name: name != MAIN):  # a dev set that two of them hold counts once
            dev = Corpus.of_split(self.dirs[name], "dev")
            if not any(_are_same(dev, other) for other in self.dev.values()):
                self.dev[name] = dev
        for dev_name, dev in self.dev.items():
            for name, train in self.train.items():
                if name != dev_name and (rows := _shared_rows(dev, train)):
                    notes.append(
                        f"warning: {name} trains on cuts with the ids and lengths of {dev_name}'s dev cuts, which "
                        f"would flatter validation: {format_examples(rows, dev.cut_id)}"
                    )

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """With several corpora, the notes and errors from inside say which one they are about."""
        first = len(self._notes)
        try:
            yield
        except UserError as error:
            if len(self.dirs) == 1:
                raise
            raise UserError(f"corpus {name}: {error.cause}", error.remedy) from error
        if len(self.dirs) > 1:
            self._notes[first:] = [f"{note} [{name}]" for note in self._notes[first:]]


def _are_same(one: Corpus, other: Corpus) -> bool:
    """A noisy copy of a dev set has its ids and lengths, so some of the audio is compared too."""
    if one.fingerprint != other.fingerprint:
        return False
    for row in range(0, len(one), 1 + len(one) // _DEV_CUTS_HEARD):
        with suppress(AudioError):  # Validation reports it.
            if not np.array_equal(one.load_audio(row), other.load_audio(row)):
                return False
    return True


def _shared_rows(dev: Corpus, train: Corpus) -> list[int]:
    found = []
    for row in range(0, len(dev), 1 + len(dev) // _DEV_CUTS_COMPARED):
        length, id_hash = dev.num_samples[row], dev.id_hashes[row]
        hashes = train.id_hashes[slice(*np.searchsorted(train.num_samples, [length, length + 1]))]
        if (place := np.searchsorted(hashes, id_hash)) < len(hashes) and hashes[place] == id_hash:
            found.append(row)
    return found
