"""Finding runs, and reading whatever they have written so far. A file that cannot be read costs only its own part."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from zipssl.data.labels.header import REPORT_NAME
from zipssl.errors import UserError
from zipssl.files import check_version
from zipssl.messages import warn
from zipssl.paths import CONFIG_NAME, LOCK_NAME, LOG_NAME
from zipssl.tools.report.records import Config, Decoding, Event, Labels, Line, Plan
from zipssl.tools.run_data import find_label_dir, find_manifest_dir
from zipssl.train.checkpointing import ExpDir
from zipssl.train.metrics import EVENTS_NAME, METRICS_NAME, read_lines

Record = TypeVar("Record", Config, Decoding, Labels)
_FORMAT_VERSION = 1  # the newest of each file that this reads
_SEARCH_DEPTH = 3
_LOG_TAIL_BYTES = 8192
_REMEDY = "Give the --exp-dir of a run, such as exp/pretrain, or a folder above it"


@dataclass
class Run:
    name: str
    folder: ExpDir
    settings: dict[str, Any]
    plan: Plan
    metrics: list[Line]
    events: list[Event]
    decodings: dict[str, Decoding]  # by split
    skipped_cuts: int
    error: str | None  # what the log ends with, if that is an error

    @property
    def rollbacks(self) -> list[Event]:
        return [event for event in self.events if event.kind == "rollback"]

    def last(self, name: str) -> float | None:
        return next((line[name] for line in reversed(self.metrics) if name in line), None)

    def status(self) -> str:
        if _is_locked(self.folder.path / LOCK_NAME):
            return "training"
        if self.error:
            return "failed"
        # A finished run that was lengthened and then stopped still has its old final file.
        final, metrics = self.folder.final_path, self.folder.path / METRICS_NAME
        is_current = final.exists() and metrics.exists() and final.stat().st_mtime >= metrics.stat().st_mtime
        is_at_end = final.exists() and (self.last("update") or 0) >= self.plan.updates
        return "finished" if is_current or is_at_end else "stopped"

    def summary(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "folder": str(self.folder.path),
            "stage": self.folder.stage,
            "status": self.status(),
            "updates": int(self.last("update") or 0),
            "hours": self.last("hours") or 0.0,
            **{name: self.last(name) for name in ("loss", "valid_loss", "valid_masked_accuracy")},
            "rollbacks": len(self.rollbacks),
            "wer": {split: decoding.wer for split, decoding in self.decodings.items()},
        }


@dataclass
class Contents:
    runs: list[Run] = field(default_factory=list)
    labels: dict[str, Labels] = field(default_factory=dict)  # by name
    faults: list[str] = field(default_factory=list)

    def leave_out(self, path: Path, reason: object) -> None:
        self.faults.append(f"{path} is left out: {reason}")
        warn(self.faults[-1])


def read_contents(roots: Sequence[Path]) -> Contents:
    run_dirs: dict[Path, None] = {}
    label_dirs: dict[Path, None] = {}
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder" if root.exists() else f"there is no folder {root}", _REMEDY)
        folders = list(_folders(root.resolve(), _SEARCH_DEPTH))
        if not any(map(_is_run, folders)):
            raise UserError(f"{root} holds no run: there is no {METRICS_NAME} in or under it", _REMEDY)
        run_dirs |= dict.fromkeys(filter(_is_run, folders))
        label_dirs |= dict.fromkeys(folder for folder in folders if os.path.isdir(folder / "train"))

    contents = Contents()
    runs = [_read_run(folder, name, contents) for folder, name in _named(list(run_dirs)).items()]
    contents.runs = sorted(runs, key=lambda run: run.folder.stage != "pretrain")
    for run in runs:
        if run.folder.stage == "pretrain" and run.settings:
            manifest_dir = find_manifest_dir(run.folder.path, "pretrain", run.settings)
            label_dirs[find_label_dir(run.folder.path, run.settings, manifest_dir).resolve()] = None
    for folder, name in _named([folder for folder in label_dirs if os.path.isfile(folder / REPORT_NAME)]).items():
        if (labels := _read_record(folder / REPORT_NAME, Labels, contents)) and any(labels.counts):
            contents.labels[name] = labels
    return contents


def _is_run(folder: Path) -> bool:
    """A run that is just starting has its lock and configuration, and no metrics yet."""
    is_starting = os.path.isfile(folder / LOCK_NAME) and os.path.isfile(folder / CONFIG_NAME)
    return is_starting or os.path.isfile(folder / METRICS_NAME)


def _folders(folder: Path, depth: int) -> Iterator[Path]:
    yield folder
    if depth:
        with suppress(OSError), os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
            for name in names:
                yield from _folders((folder / name).resolve(), depth - 1)


def _named(folders: Sequence[Path]) -> dict[Path, str]:
    """Each folder's path from the parent that they all share."""
    shared = os.path.commonpath([folder.parent for folder in folders]) if folders else ""
    return {folder: os.path.relpath(folder, shared) for folder in folders}


def _read_run(folder: Path, name: str, contents: Contents) -> Run:
    config = _read_record(folder / CONFIG_NAME, Config, contents)
    lines = _read_lines(folder / METRICS_NAME, Line, contents)
    metrics = [line for line in lines if line.get("update") is not None and line.get("hours") is not None]
    stage = config.stage if config else "pretrain" if any("masked_accuracy" in line for line in metrics) else "finetune"
    run_folder = ExpDir(folder, stage)
    decodings = {}
    for path in sorted(folder.glob("decode-*.json")) + sorted(folder.glob("*/decode-*.json")):
        if decoding := _read_record(path, Decoding, contents):
            split = path.stem.removeprefix("decode-")
            decodings[split if path.parent == folder else f"{split} ({path.parent.name})"] = decoding
    skipped_cuts = 0
    with suppress(OSError):
        skipped_cuts = run_folder.skipped_path.read_bytes().count(b"\n")
    return Run(
        name,
        run_folder,
        config.settings if config else {},
        (config and config.plan) or Plan(),
        metrics,
        _read_lines(folder / EVENTS_NAME, Event, contents),
        decodings,
        skipped_cuts,
        _last_error(folder / LOG_NAME),
    )


def _read_record(path: Path, kind: type[Record], contents: Contents) -> Record | None:
    try:
        content = json.loads(path.read_bytes())
        check_version(content.get("format_version") if isinstance(content, dict) else None, _FORMAT_VERSION, path)
        return msgspec.convert(content, kind)
    except (OSError, ValueError, msgspec.ValidationError, UserError) as error:
        contents.leave_out(path, error.strerror if isinstance(error, OSError) else error)
        return None


def _read_lines(path: Path, kind: Any, contents: Contents) -> list[Any]:
    try:
        lines = read_lines(path)
    except OSError as error:
        contents.leave_out(path, error.strerror)
        return []
    records = []
    for line in lines:
        with suppress(msgspec.ValidationError):
            records.append(msgspec.convert(line, kind))
    if len(records) < len(lines):
        contents.leave_out(path, f"in part, as {len(lines) - len(records)} of its lines are of an unknown form")
    return records


def _last_error(log_path: Path) -> str | None:
    try:
        with open(log_path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            _date, _time, text = file.read().decode(errors="replace").splitlines()[-1].split(" ", 2)
    except (OSError, IndexError, ValueError):
        return None
    return text.removeprefix("error: ") if text.startswith("error: ") else None


def _is_locked(path: Path) -> bool:
    """Only asks: taking the lock, even for a moment, could turn away a run that is starting."""
    try:
        with open(path, "rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
    except OSError:
        pass
    return False
