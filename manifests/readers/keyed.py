"""Files of `KEY value` lines, and look-ups in them that need no memory."""

import sqlite3
from collections.abc import Iterable, Iterator

from zipssl.data.text_files import TextFile


def keyed_lines(file: TextFile) -> Iterator[tuple[str, str, int]]:
    """Yield (key, the rest of the line, line number)."""
    for number, line in file.lines():
        if (words := line.split(None, 1)) and words[0] != "#":
            yield words[0], words[1].strip() if len(words) > 1 else "", number


class KeyedFile:
    """The entries of a file by key, in a temporary database. One key with two different values is refused."""

    def __init__(self, file: TextFile, entries: Iterable[tuple[str, str, int]]) -> None:
        self.file = file
        self._database = sqlite3.connect("")
        try:
            self._fill(entries)
        except sqlite3.OperationalError as error:
            cause = f"there is no room to sort it ({error})."
            raise file.error(0, cause, "Point the environment variable TMPDIR at a larger disk.") from error

    def close(self) -> None:
        self._database.close()

    def take(self, key: str) -> tuple[str, int] | None:
        """(value, line number), which no longer counts as unused."""
        found = self._database.execute("SELECT value, line FROM entries WHERE key = ?", (key,)).fetchone()
        if found:
            self._database.execute("INSERT OR IGNORE INTO used VALUES (?)", (key,))
        return found

    def unused(self) -> Iterator[tuple[str, str, int]]:
        return self._database.execute("SELECT key, value, line FROM entries WHERE key NOT IN used ORDER BY line")

    def _fill(self, entries: Iterable[tuple[str, str, int]]) -> None:
        self._database.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE entries (key TEXT, value TEXT, line INTEGER);"
            "CREATE TABLE used (key TEXT PRIMARY KEY) WITHOUT ROWID"
        )
        self._database.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries)
        self._database.execute("CREATE INDEX by_key ON entries (key)")
        clash = "SELECT key, min(line), max(line) FROM entries GROUP BY key HAVING min(value) != max(value)"
        for key, first, last in self._database.execute(clash):
            raise self.file.error(last, f"{key} is a duplicate of the id on line {first}.", "Keep one of the two.")
