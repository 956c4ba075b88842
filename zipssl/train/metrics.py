"""What a run writes about itself: metrics, events, skipped cuts, TensorBoard, and progress lines."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from zipssl.data.sampler import SamplerState
from zipssl.files import Json, strict_json
from zipssl.messages import format_duration, say, warn
from zipssl.train.checkpointing import ExpDir
from zipssl.train.result import describe_metrics, describe_validation

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

FORMAT_VERSION = 1
METRICS_NAME, EVENTS_NAME = "metrics.jsonl", "events.jsonl"
_PROGRESS_EVERY_S = 10.0
_SKIPS_SHOWN = 5


class MetricsLogger:
    """Only the first rank has one."""

    def __init__(self, exp_dir: ExpDir, tensorboard: bool) -> None:
        self._exp_dir = exp_dir
        self._metrics_path = exp_dir.path / METRICS_NAME
        self._wants_tensorboard = tensorboard
        self._writer: SummaryWriter | None = None
        self._shown_at = -math.inf
        listed = exp_dir.skipped_path.read_text("utf-8", "replace") if exp_dir.skipped_path.exists() else ""
        self._skipped = {line.partition("\t")[0] for line in listed.splitlines()}

    def rewind(self, update: int, metrics_bytes: int) -> list[dict[str, Json]]:
        """Remove what was logged after a checkpoint, and return it."""
        with open(self._metrics_path, "a+b") as file:
            file.seek(min(metrics_bytes, file.tell()))
            start, dropped = file.tell(), file.read()
            file.truncate(start)
        if self._wants_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.close()
            self._writer = SummaryWriter(self._exp_dir.path / "tensorboard", purge_step=update + 1, flush_secs=10)
        return _parse_lines(dropped)

    def metrics(self, line: Mapping[str, float], total_updates: int, left_s: float) -> int:
        """Returns the size of the metrics file."""
        size = _append(self._metrics_path, line)
        for name, value in line.items():
            if self._writer and name != "update":
                tag = name.replace("valid_", "valid/", 1) if name.startswith("valid_") else f"train/{name}"
                self._writer.add_scalar(tag, value, line["update"])
        if "valid_loss" in line or time.monotonic() - self._shown_at > _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            say(
                f"update {line['update']}/{total_updates}  epoch {line['epoch']}  {describe_metrics(line)}  "
                f"lr {line['lr']:.2g}  {line['audio_s_per_s']:,.0f} audio s/s  {format_duration(left_s)} left"
            )
        if "valid_loss" in line:
            say(f"  validation: {describe_validation(line)}")
        return size

    def event(self, kind: str, text: str, position: SamplerState, **details: object) -> None:
        warn(text)
        event = {"format_version": FORMAT_VERSION, "kind": kind, "update": position.update}
        _append(self._exp_dir.path / EVENTS_NAME, {**event, "hours": position.audio_s / 3600, "text": text, **details})

    def skipped(self, reasons: Mapping[str, str]) -> None:
        for cut_id, reason in reasons.items():
            if (name := " ".join(cut_id.split())) not in self._skipped:
                self._skipped.add(name)
                with open(self._exp_dir.skipped_path, "a", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(f"{name}\t{' '.join(reason.split())}\n")
                if len(self._skipped) <= _SKIPS_SHOWN or len(self._skipped).bit_count() == 1:
                    warn(f"skipped cut {cut_id} ({len(self._skipped)} in {self._exp_dir.skipped_path}): {reason}")

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def read_lines(path: Path) -> list[dict[str, Json]]:
    return _parse_lines(path.read_bytes()) if path.exists() else []


def _parse_lines(content: bytes) -> list[dict[str, Json]]:
    lines = []
    for line in content.splitlines():
        with suppress(ValueError):  # a kill can leave half a line
            lines.append(json.loads(line))
    return [line for line in lines if isinstance(line, dict)]


def _append(path: Path, content: Mapping[str, object]) -> int:
    with open(path, "ab") as file:
        file.write(json.dumps(strict_json(content)).encode() + b"\n")
        return file.tell()
