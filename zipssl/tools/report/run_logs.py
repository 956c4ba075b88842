"""Finding runs, and reading what they have written so far. An unreadable file is named and left out."""

import glob
import json
import os
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from zipssl.data.labels.header import REPORT_NAME
from zipssl.errors import UserError
from zipssl.files import check_version
from zipssl.messages import format_count
from zipssl.paths import CONFIG_NAME, LOCK_NAME, LOG_NAME
from zipssl.tools.data_dirs import find_data_dirs
from zipssl.tools.report.records import ConfigRecord, DecodeRecord, EventRecord, LabelsRecord, MetricsLine, PlanRecord
from zipssl.train.checkpointing import ExpDir
from zipssl.train.metrics import EVENTS_NAME, METRICS_NAME, read_lines

T = TypeVar("T")
_FORMAT_VERSION = 1  # the newest of each file that this reads
_SEARCH_DEPTH = 3
_LOG_TAIL_BYTES = 8192
_REMEDY = "Give the --exp-dir of a run, such as exp/pretrain, or a folder above it"


class RunLog:
    """What one run's folder holds. A message for each unreadable file is appended to `unreadable`."""

    def __init__(self, folder: Path, name: str, unreadable: list[str]) -> None:
        config = _read_json(folder / CONFIG_NAME, ConfigRecord, unreadable)
        lines = _read_jsonl(folder / METRICS_NAME, MetricsLine, unreadable)
        self.metrics = [line for line in lines if line.get("update") is not None and line.get("hours") is not None]
        config = config or ConfigRecord("finetune" if self.last("masked_accuracy") is None else "pretrain")
        self.name, self.stage, self.exp_dir = name, config.stage, ExpDir(folder, config.stage)
        self.settings, self.plan = config.settings, config.plan or PlanRecord()
        self.events = _read_jsonl(folder / EVENTS_NAME, EventRecord, unreadable)
        self.rollbacks = [event for event in self.events if event.kind == "rollback"]
        self.decodings: dict[str, DecodeRecord] = {}  # by split
        for path in sorted(folder.glob("decode-*.json")) + sorted(folder.glob("*/decode-*.json")):
            if decoding := _read_json(path, DecodeRecord, unreadable):
                split = path.stem.removeprefix("decode-")
                self.decodings[split if path.parent == folder else f"{split} ({path.parent.name})"] = decoding
        self.skipped_cuts = 0
        with suppress(OSError):
            self.skipped_cuts = self.exp_dir.skipped_path.read_bytes().count(b"\n")
        speeds = [speed for line in self.metrics if (speed := line.get("audio_s_per_s"))]
        self.median_audio_s_per_s = statistics.median(speeds) if speeds else None
        self.error = _final_error(folder / LOG_NAME)
        self.updates, self.hours = int(self.last("update") or 0), self.last("hours") or 0.0
        self.status = "training" if _is_locked(folder / LOCK_NAME) else "failed" if self.error else self._end_status()

    def last(self, metric: str) -> float | None:
        return next((line[metric] for line in reversed(self.metrics) if metric in line), None)

    def summary(self) -> dict[str, object]:
        return {
            **{name: getattr(self, name) for name in ("name", "stage", "status", "updates", "hours")},
            **{metric: self.last(metric) for metric in ("loss", "valid_loss", "valid_masked_accuracy")},
            "folder": str(self.exp_dir.path),
            "rollbacks": len(self.rollbacks),
            "wer": {split: decoding.wer for split, decoding in self.decodings.items()},
        }

    def _end_status(self) -> str:
        # A finished run that was lengthened and then stopped still has its old final checkpoint.
        final, metrics = self.exp_dir.final_path, self.exp_dir.path / METRICS_NAME
        is_current = final.exists() and metrics.exists() and final.stat().st_mtime >= metrics.stat().st_mtime
        return "finished" if is_current or (final.exists() and self.updates >= self.plan.updates) else "stopped"


def read_runs(roots: Sequence[Path], unreadable: list[str]) -> list[RunLog]:
    """Every run in or under the folders: pretraining first, then fine-tuning, then users' own tasks."""
    folders: list[Path] = []
    for root in roots:
        if not root.is_dir():
            raise UserError(f"{root} is not a folder" if root.exists() else f"there is no folder {root}", _REMEDY)
        # A run that is just starting has its lock and configuration, and no metrics yet.
        starting = _folders_with(LOCK_NAME, root) & _folders_with(CONFIG_NAME, root)
        if not (found := starting | _folders_with(METRICS_NAME, root)):
            raise UserError(f"{root} holds no run: there is no {METRICS_NAME} in or under it", _REMEDY)
        folders += sorted(found)
    runs = [RunLog(folder, name, unreadable) for folder, name in _short_names(folders).items()]
    return sorted(runs, key=lambda run: (run.stage != "pretrain", run.stage != "finetune", run.stage))


def read_labels(roots: Sequence[Path], runs: Sequence[RunLog], unreadable: list[str]) -> dict[str, LabelsRecord]:
    """By name, the reports of the label dirs under the folders, and of those that the runs trained on."""
    folders = [folder for root in roots for folder in sorted(_folders_with("train", root))]
    pretraining = [run for run in runs if run.stage == "pretrain" and run.settings]
    folders += [find_data_dirs(run.exp_dir, run.settings)[1].resolve() for run in pretraining]
    names = _short_names([folder for folder in folders if os.path.isfile(folder / REPORT_NAME)])
    records = {name: _read_json(folder / REPORT_NAME, LabelsRecord, unreadable) for folder, name in names.items()}
    return {name: record for name, record in records.items() if record and any(record.counts)}


def _folders_with(name: str, root: Path) -> set[Path]:
    patterns = ("*/" * depth + name for depth in range(_SEARCH_DEPTH + 1))
    return {(root / path).parent.resolve() for pattern in patterns for path in glob.iglob(pattern, root_dir=root)}


def _short_names(folders: Sequence[Path]) -> dict[Path, str]:
    """Each folder's path from the parent that they all share."""
    shared = os.path.commonpath([folder.parent for folder in folders]) if folders else ""
    return {folder: os.path.relpath(folder, shared) for folder in folders}


def _read_json(path: Path, kind: type[T], unreadable: list[str]) -> T | None:
    try:
        content = json.loads(path.read_bytes())
        check_version(content.get("format_version") if isinstance(content, dict) else None, _FORMAT_VERSION, path)
        return msgspec.convert(content, kind)
    except (OSError, ValueError, msgspec.ValidationError, UserError) as error:
        unreadable.append(f"{path} is left out: {error.strerror if isinstance(error, OSError) else error}")
        return None


def _read_jsonl(path: Path, kind: type[T], unreadable: list[str]) -> list[T]:
    try:
        lines = read_lines(path)
    except OSError as error:
        unreadable.append(f"{path} is left out: {error.strerror}")
        return []
    records = []
    for line in lines:
        with suppress(msgspec.ValidationError):
            records.append(msgspec.convert(line, kind))
    if num_bad := len(lines) - len(records):
        unreadable.append(f"{path} is left out in part: it has {format_count(num_bad, 'line')} of an unknown form")
    return records


def _final_error(log_path: Path) -> str | None:
    """The log's last line, if that is an error."""
    with suppress(OSError, IndexError, ValueError), open(log_path, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        _date, _time, level, text = file.read().decode(errors="replace").splitlines()[-1].split(" ", 3)
        return text if level == "error:" else None
    return None


def _is_locked(path: Path) -> bool:
    """Tests the lock without taking it, which could make a starting run find its folder in use."""
    with suppress(OSError), open(path, "rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
    return False
