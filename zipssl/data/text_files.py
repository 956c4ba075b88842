"""Read text files however they were saved: compressed or not, in any Unicode encoding, with any line ends."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from zipssl.data.cut import where
from zipssl.errors import UserError

MAX_LINE_CHARS = 1 << 25  # An hour of labels at 100 Hz takes 1.5 million.
CODE_FENCE = re.compile(r"```\w*")  # Around text that was copied from Markdown.
_HEAD_CHARS = 1 << 16
_UNDECODED = re.compile("[\udc80-\udcff]")  # What errors="surrogateescape" makes of invalid bytes.


def is_binary(head: str) -> bool:
    return "\1" in head or 8 * head.count("\0") > len(head)  # Fixed-width exports leave some NULs in text.


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str = "UTF-8"  # Named by the user, and never guessed. A byte-order mark overrides it.
    content: bytes | None = None  # Of a member of an archive, for which `path` is only a name.

    def error(self, line: int, cause: str, remedy: str) -> UserError:
        return UserError(f"{where(self.path, line)}: {cause}", remedy)

    def lines(self, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
        """Yield (line number, line without its end)."""
        with self.open() as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_CHARS + 1), ""), 1):
                if len(line := line.removesuffix("\n")) > MAX_LINE_CHARS:
                    raise self.too_long(number)
                if not line.isascii():
                    line = self.checked(line, number).lstrip("\ufeff")  # Files joined by `cat` have several BOMs.
                if (keep_blank or (line and not line.isspace())) and not CODE_FENCE.fullmatch(line):
                    yield number, line

    def head(self) -> str:
        """Enough of the start to recognise the format."""
        with self.open() as stream:
            return CODE_FENCE.sub("", stream.read(_HEAD_CHARS))

    def looks_like_utf8(self) -> bool:
        """Whether UTF-8 would give another valid text. This serves a warning, and never chooses the encoding."""
        head = TextFile(self.path).head()
        return not _UNDECODED.search(head) and head != self.head()

    def too_long(self, line: int) -> UserError:
        cause = f"this line or entry is longer than the limit of {MAX_LINE_CHARS:,} characters."
        return self.error(line, cause, "Check that the file is a manifest, with one entry on each line.")

    def checked(self, text: str, line: int) -> str:
        if _UNDECODED.search(text):
            remedy = "Save it as UTF-8, or name its encoding to manifests.prepare, as in --encoding cp1252."
            raise self.error(line, f"the text is not {self.encoding}.", remedy)
        return text

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        try:
            with self.path.open("rb") if self.content is None else io.BufferedReader(io.BytesIO(self.content)) as raw:
                data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                marked = json.detect_encoding(data.peek(4)[:4])  # "utf-8" unless the first bytes say otherwise
                yield io.TextIOWrapper(data, self.encoding if marked == "utf-8" else marked, "surrogateescape")
        except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
            reason = getattr(error, "strerror", None) or error
            remedy = "Check its path." if isinstance(error, FileNotFoundError) else "Restore it, or write it again."
            raise self.error(0, f"the file cannot be read ({reason}).", remedy) from error
