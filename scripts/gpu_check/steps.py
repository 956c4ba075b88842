"""Running one part's commands within its time limit, and recording each result as it comes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal, NotRequired, TypeAlias, TypedDict  # noqa: TID251

from scripts.gpu_check.settings import ROOT
from zipssl.messages import say

_WIND_UP_SHARE = 0.03  # of the limit, between the request to stop and the kill


CommandResult: TypeAlias = dict[str, Any]  # another process's `--json`, as `json.loads` returns it
Status = Literal["unfinished", "passed", "skipped", "failed"]


class PartRecord(TypedDict):
    """A part's entry in summary.json."""

    status: Status
    device: str
    results: dict[str, CommandResult]
    seconds: NotRequired[float]
    summary: NotRequired[str]


class PartFailed(Exception):
    pass


class PartSkipped(Exception):
    pass


class Steps:
    def __init__(
        self,
        environment: Mapping[str, str],
        work_dir: Path,
        out: Path,
        limit_s: float,
        entry: PartRecord,
        save: Callable[[], None],
    ) -> None:
        self.work_dir, self.out = work_dir, out
        self._environment, self._limit_s, self._entry, self._save = environment, limit_s, entry, save
        self._started_at = time.monotonic()

    def save(self) -> None:
        self._entry["seconds"] = round(time.monotonic() - self._started_at, 1)
        self._save()

    def finish(self, status: Status, summary: str) -> None:
        self._entry["status"], self._entry["summary"] = status, summary
        self.save()

    def run(self, name: str, words: Sequence[object], as_json: bool = True) -> CommandResult:
        """The result of `python -m WORDS`."""
        return self.run_together({name: words}, as_json)[name]

    def run_together(self, commands: Mapping[str, Sequence[object]], as_json: bool = True) -> dict[str, CommandResult]:
        results, faults = self._entry["results"], []
        with ExitStack() as stack:
            started = {name: stack.enter_context(self._started(words, as_json)) for name, words in commands.items()}
            for name, (process, output, last_lines) in started.items():
                try:
                    status = process.wait(self._left_s(1 - _WIND_UP_SHARE))
                except subprocess.TimeoutExpired:
                    raise PartFailed(f"{name} did not end within the part's {self._limit_s:g} s") from None
                output.seek(0)
                results[name] = _last_object(output.read())
                self.save()
                if status or (as_json and not results[name]):
                    faults.append(partial(_cause, name, results[name], status, last_lines))
        if faults:  # only now has each command's last line been read
            raise PartFailed("; ".join(cause() for cause in faults))
        return {name: results[name] for name in commands}

    @contextmanager
    def _started(
        self, words: Sequence[object], as_json: bool
    ) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes], list[str]]]:
        command = [sys.executable, "-m", *map(str, words), *["--json"] * as_json]
        say(f"$ python {shlex.join(command[1:])}")
        last_lines: list[str] = []
        reader, writer = os.pipe()
        with tempfile.TemporaryFile() as output:
            stdout = output if as_json else writer
            process = subprocess.Popen(
                command, stdout=stdout, stderr=writer, cwd=ROOT, env=self._environment, start_new_session=True
            )
            os.close(writer)
            relay = threading.Thread(target=_relay, args=(reader, last_lines), daemon=True)
            relay.start()
            try:
                yield process, output, last_lines
            finally:
                self._end_group(process)
                relay.join(1)

    def _end_group(self, process: subprocess.Popen[bytes]) -> None:
        """Interrupt before killing, so that the command can say how far it got."""
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(min(self._left_s(1), _WIND_UP_SHARE * self._limit_s))
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _left_s(self, share: float) -> float:
        return max(0.0, self._started_at + share * self._limit_s - time.monotonic())


def _relay(descriptor: int, last_lines: list[str]) -> None:
    with open(descriptor, encoding="utf-8", errors="replace") as stream:
        for line in stream:
            say(line.rstrip())
            if line.strip():
                last_lines[:] = [line.strip()]


def _last_object(output: bytes) -> CommandResult:
    """A library may have written to standard output too."""
    lines = [line for line in output.splitlines() if line.startswith(b'{"')]
    return json.loads(lines[-1]) if lines else {}


def _cause(name: str, result: CommandResult, status: int, last_lines: Sequence[str]) -> str:
    checks = [f"{each['name']}: {each['cause']}" for each in result.get("checks", ()) if each["status"] == "failed"]
    return "; ".join(checks) or f"{name} ended with status {status}: {''.join(last_lines)}"
