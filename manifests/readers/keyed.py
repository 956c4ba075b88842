"""Files of `KEY value` lines."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from manifests.disk_dict import DiskDict
from zipssl.data.text_files import TextFile


def keyed_lines(file: TextFile) -> Iterator[tuple[str, str, int]]:
    """Yield (key, the rest of the line, line number)."""
    for number, line in file.lines():
        if (words := line.split(None, 1)) and words[0] != "#":
            yield words[0], words[1].strip() if len(words) > 1 else "", number


@contextmanager
def by_key(file: TextFile | None, entries: Iterable[tuple[str, str, int]] | None = None) -> Iterator[DiskDict[str]]:
    """The file's `entries`, which default to its keyed lines. A key with two different values is refused."""
    with DiskDict[str]() as values:
        if file:
            for key, value, line in entries or keyed_lines(file):
                if (earlier := values.add(key, value, line)) and earlier[0] != value:
                    cause = f"{key} is a duplicate of the id on line {earlier[1]}."
                    raise file.error(line, cause, "Keep one of the two.")
        yield values
