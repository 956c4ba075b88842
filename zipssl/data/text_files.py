"""Read text files however they were saved: compressed or not, in any Unicode encoding, with any line ends."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from zipssl.data.cut import where
from zipssl.errors import UserError

MAX_LINE_CHARS = 1 << 25  # An hour of labels at 100 Hz takes 1.5 million.
_CHUNK_CHARS = 1 << 16


@dataclass(frozen=True)
class TextFile:
    path: Path
    legacy_encoding: str | None = None  # For a file that is not Unicode, which no rule can identify safely.

    def other(self, path: Path) -> "TextFile":
        return replace(self, path=path)

    def error(self, line: int, cause: str, remedy: str) -> UserError:
        return UserError(f"{where(self.path, line)}: {cause}", remedy)

    def lines(self, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
        """Yield (line number, line without its end)."""
        with self.open() as stream:
            number, unfinished = 0, ""
            while (chunk := stream.read(max(_CHUNK_CHARS, len(unfinished)))) or unfinished:
                *whole, unfinished = (unfinished + (chunk or "\n")).split("\n")
                for line in whole:
                    number += 1
                    if len(line) > MAX_LINE_CHARS:
                        raise self.too_long(number)
                    if not line.isascii():
                        line = self.repaired(line, number).lstrip("\ufeff")  # Files joined by `cat` have several marks.
                    if keep_blank or (line and not line.isspace()):
                        yield number, line
                if len(unfinished) > MAX_LINE_CHARS:
                    raise self.too_long(number + 1)

    def head(self) -> str:
        """Enough of the start to recognise the format."""
        with self.open() as stream:
            return stream.read(_CHUNK_CHARS)

    def too_long(self, line: int) -> UserError:
        cause = f"this line or entry is longer than the limit of {MAX_LINE_CHARS:,} characters."
        return self.error(line, cause, "Check that the file is a manifest, with one entry on each line.")

    def repaired(self, text: str, line: int) -> str:
        """`text` with any bytes that were not UTF-8 read in the legacy encoding."""
        try:
            text.encode()
        except UnicodeEncodeError:
            try:
                return text.encode(errors="surrogateescape").decode(self.legacy_encoding or "utf-8")
            except UnicodeError:
                cause = f"the text is not {self.legacy_encoding or 'UTF-8 or UTF-16'}."
                remedy = "Save it as UTF-8, or name its encoding to manifests.prepare, as in --encoding cp1252."
                raise self.error(line, cause, remedy) from None
        return text

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        try:
            with self.path.open("rb") as raw:
                data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                with io.TextIOWrapper(data, _unicode_encoding(data.peek(4)[:4]), "surrogateescape") as stream:
                    yield stream
        except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise self.error(0, f"the file cannot be read ({reason}).", "Restore it, or write it again.") from error


def _unicode_encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if start[1:2] == b"\0" and start[0]:
        return "utf-16-le"
    if start[:1] == b"\0" and start[1:2] != b"\0":
        return "utf-16-be"
    return "utf-8-sig"
