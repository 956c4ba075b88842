"""Calling the stages of a run."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any  # noqa: TID251

from zipssl.cli import find_command
from zipssl.config import flatten, parse
from zipssl.files import write_json
from zipssl.messages import say
from zipssl.tools import stages
from zipssl.tools.stages import StageResult

_FORMAT_VERSION = 2


def parse_stage(command: str, words: Sequence[object]) -> dict[str, Any]:
    """Every setting of a stage by name. Their types depend on the command."""
    found = find_command(command)
    return flatten(parse(found.settings_class, list(map(str, words)), f"zipssl {command}", found.ignored_flags)[0])


def call(command: str, *words: object) -> StageResult:
    return _described(command, stages.run_stage(command, words))


def call_once(folder: Path, command: str, *words: object) -> StageResult:
    """A repeat takes the result from `folder`, unless the words have changed, or a file that they name.

    This also guards a resume: labels that were made again could differ, and their student would refuse them.
    """
    path, texts = _record_path(folder, command), list(map(str, words))

    def key() -> list[object]:
        return [_FORMAT_VERSION, texts, _stamps(texts)]

    with suppress(OSError, ValueError, KeyError, TypeError):
        if (record := json.loads(path.read_bytes()))["key"] == key():
            say(f"\n== zipssl {command} was done before, into {folder}")
            return _described(command, record["result"])
    result = call(command, *words)
    write_json(path, {"key": key(), "result": result})
    return result


def last_result(folder: Path, command: str) -> StageResult | None:
    """Of the latest `call_once` into `folder`, whatever its words."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads(_record_path(folder, command).read_bytes())["result"])
    return None


def _record_path(folder: Path, command: str) -> Path:
    return folder / f".run-{command}.json"


def _described(command: str, result: StageResult) -> StageResult:
    say(find_command(command).describe(result))
    return result


def _stamps(words: Iterable[str]) -> list[list[int]]:
    """Of each file that is named, and of the cuts in each folder."""
    paths = [Path(word.partition("=")[2] if word.startswith("--") else word) for word in words]
    files = [each for path in paths for each in (sorted(path.glob("cuts_*")) if os.path.isdir(path) else [path])]
    return [[status.st_size, status.st_mtime_ns] for status in map(os.stat, filter(os.path.isfile, files))]
