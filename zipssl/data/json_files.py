"""Stream the entries of JSON lines, a JSON array or a YAML list, each as JSON text."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from types import SimpleNamespace
from typing import TypeVar

import msgspec

from zipssl.data.text_files import CODE_FENCE, MAX_LINE_CHARS, TextFile
from zipssl.errors import UserError

MAX_NESTING = 64  # A mixed lhotse cut with alignments has about ten levels.
_CHUNK_CHARS = 1 << 20
_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_BRACKET = re.compile(r"[][{}]")
_BETWEEN_ENTRIES = re.compile(rf"(?:[\s,\[\]]|(?:#|//)[^][\n]*\n|{CODE_FENCE.pattern})*+")
_COMMENT_MARKS = ("#", "//")
_JSON_START = re.compile(r"""\s*+(?:(?:#|//).*+\s*+)*+(?:(?:\[\s*+)?\{\s*+["'}]|\[\s*+[][])""")
_YAML_LIST = re.compile(r"(?:---\s++|#.*+\s++)*+- +\w+:\s")
_FIX = "Correct or remove the entry."

T = TypeVar("T")


def holds_entries(head: str) -> bool:
    return bool(_JSON_START.match(head) or _YAML_LIST.match(head.lstrip()))


def entries(file: TextFile) -> Iterator[tuple[int, str]]:
    """Yield (line number, JSON text)."""
    head = file.head().lstrip()
    if _YAML_LIST.match(head):
        return _yaml_entries(file)
    first_line = next((line for line in head.split("\n") if line and not line.startswith(_COMMENT_MARKS)), "").strip()
    is_spread_over_lines = first_line.startswith("[") or (first_line.endswith(("{", ",")) and first_line[0] == "{")
    if is_spread_over_lines:
        return _array_entries(file)
    return (line for line in file.lines() if not line[1].startswith(_COMMENT_MARKS))


def decode(decoder: "msgspec.json.Decoder[T]", text: str, file: TextFile, line: int) -> T:
    if text.count("{") + text.count("[") > MAX_NESTING and _is_too_deep(text):
        raise _too_deep(file, line)
    try:
        return decoder.decode(text)
    except msgspec.ValidationError as error:
        raise file.error(line, f"the entry is not valid ({error}).", _FIX) from None
    except msgspec.DecodeError as error:
        try:  # Python writes NaN into JSON, which msgspec refuses and the slower json module reads.
            return decoder.decode(msgspec.json.encode(json.loads(text, parse_constant=lambda _: None)))
        except (ValueError, msgspec.DecodeError):
            raise file.error(line, f"{error}.", _FIX) from None


def _too_deep(file: TextFile, line: int) -> UserError:
    return file.error(line, f"the entry is nested deeper than the limit of {MAX_NESTING} levels.", _FIX)


def _is_too_deep(text: str) -> bool:
    steps = (1 if bracket in "[{" else -1 for bracket in _BRACKET.findall(_STRING.sub("", text)))
    return max(accumulate(steps), default=0) > MAX_NESTING


def _array_entries(file: TextFile) -> Iterator[tuple[int, str]]:
    parser = json.JSONDecoder()
    with file.open() as stream:
        buffer, position, line, open_arrays = "", 0, 1, 0
        while True:
            gap = _BETWEEN_ENTRIES.match(buffer, position)
            assert gap is not None
            position, line = gap.end(), line + gap[0].count("\n")
            open_arrays += gap[0].count("[") - gap[0].count("]")
            if open_arrays > MAX_NESTING:
                raise _too_deep(file, line)
            try:
                _, end = parser.raw_decode(buffer, position)
            except RecursionError:
                raise _too_deep(file, line) from None
            except ValueError as error:
                buffer, position = buffer[position:], 0
                if len(buffer) > MAX_LINE_CHARS:
                    raise file.too_long(line) from None
                if more := stream.read(max(_CHUNK_CHARS, len(buffer))):
                    buffer += more
                    continue
                if buffer or open_arrays:
                    reason = getattr(error, "msg", error) if buffer else "the file ends early"
                    raise file.error(line, f"JSON is malformed: {reason}.", _FIX) from None
                return
            text = buffer[position:end]
            yield line, file.checked(text, line)
            position, line = end, line + text.count("\n")


def _yaml_entries(file: TextFile) -> Iterator[tuple[int, str]]:
    """Early lhotse wrote YAML. Its list is loaded one entry at a time, so that it may have any length."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_node(self, parent: yaml.Node | None, index: int) -> yaml.Node | None:
            if self.check_event(yaml.AliasEvent):  # A few aliases can expand to gigabytes.
                raise file.error(line, "the entry uses a YAML alias.", "Save the manifest as JSON lines.")
            return super().compose_node(parent, index)

    line, lines = 0, (text + "\n" for _, text in file.lines(keep_blank=True))
    try:
        loader = Loader(SimpleNamespace(read=lambda _: next(lines, "")))
        while not isinstance(event := loader.peek_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.MappingStartEvent | yaml.AliasEvent | yaml.ScalarEvent):
                line = event.start_mark.line + 1
                yield line, json.dumps(loader.construct_document(loader.compose_node(None, 0)), default=str)
            else:
                loader.get_event()
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise file.error(line, f"YAML is malformed: {' '.join(str(error).split())}", _FIX) from None
