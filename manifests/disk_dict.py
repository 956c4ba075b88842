"""A dictionary in a temporary SQLite database, for look-ups in corpora that do not fit in memory."""

import sqlite3
from collections.abc import Iterator
from typing import Generic, Self, TypeVar

from zipssl.errors import UserError

V = TypeVar("V", int, str, bytes)


class DiskDict(Generic[V]):
    """Each entry also has the number of its line, and remembers whether it has been looked up."""

    def __init__(self, path: str = "") -> None:
        self._database = sqlite3.connect(path)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value, line, used DEFAULT 0)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def add(self, key: str, value: V, line: int = 0) -> tuple[V, int] | None:
        """If the key is already there, change nothing and return its (value, line)."""
        try:
            self._database.execute("INSERT INTO entries (key, value, line) VALUES (?, ?, ?)", (key, value, line))
        except sqlite3.IntegrityError:
            return self._database.execute("SELECT value, line FROM entries WHERE key = ?", (key,)).fetchone()
        except sqlite3.OperationalError as error:
            raise UserError(f"A temporary file cannot be written ({error}).", "Set TMPDIR to a larger disk.") from error
        return None

    def take(self, key: str) -> tuple[V, int] | None:
        """(value, line). The entry now counts as used."""
        self._database.execute("UPDATE entries SET used = 1 WHERE key = ? AND NOT used", (key,))
        return self._database.execute("SELECT value, line FROM entries WHERE key = ?", (key,)).fetchone()

    def unused(self) -> Iterator[tuple[str, V, int]]:
        return self._database.execute("SELECT key, value, line FROM entries WHERE NOT used ORDER BY rowid")
