"""The process in which one rank's checks run. If it dies or hangs, its stack gives the cause."""

import faulthandler
import math
import multiprocessing
import os
import pkgutil
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from zipssl.errors import UserError
from zipssl.messages import format_duration
from zipssl.processes import describe_exit, exit_with_parent
from zipssl.tools.selftest.checks import Check
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckFailed, CheckOutcome, CheckSkipped
from zipssl.tools.selftest.settings import COMPILING_TIMEOUT_S, TIMEOUT_S

_DUMP_STACK = signal.SIGUSR2
POLL_S = 0.02
_GRACE_S = 3.0  # for a rank to reach its own outcome once another has failed
_EXIT_S = 30.0  # a process that is stuck in a driver may never end
_LINES_SHOWN, _MAX_CAUSE_LENGTH = 100, 400  # enough for a whole stack, which starts at its innermost frame
_INNERMOST_FRAME = re.compile(r'most recent call first\):\n  File "(.*)", line (\d+) in (.*)')


class CheckWorker:
    def __init__(self, name: str, context: CheckContext) -> None:
        self.name, self._given_timeout_s = name, context.settings.timeout
        context.own_folder.mkdir(exist_ok=True)
        self._log_path = context.own_folder / "worker.log"
        # The child's end stays open here too, so that sending to a dead worker raises no error.
        self._pipe, self._child_pipe = multiprocessing.Pipe()
        # Forking avoids importing torch again, and is safe as this process has not touched CUDA.
        arguments = (context, self._child_pipe, self._log_path, os.getpid())
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
        self._process.start()

    def run(self, check: Check, has_failed_elsewhere: Callable[[], bool]) -> CheckOutcome:
        self._log_path.write_bytes(b"")
        self._pipe.send(check)
        started_at, timeout_s, abandon_at = time.monotonic(), TIMEOUT_S, math.inf
        while time.monotonic() < abandon_at:
            if has_failed_elsewhere():
                abandon_at = min(abandon_at, time.monotonic() + _GRACE_S)
            status = self._process.exitcode  # read before the pipe, so that a dead worker's last message is not lost
            if self._pipe.poll(POLL_S):
                if isinstance(message := self._pipe.recv(), CheckOutcome):
                    return message
                timeout_s = message  # only the worker can look at the device, to know whether it compiles
            elif status is not None:
                hint = "; the host may be out of memory" if status == -signal.SIGKILL else ""
                return CheckOutcome("failed", f"the process {describe_exit(status)}{self._last_place()}{hint}")
            elif time.monotonic() - started_at > (limit_s := self._given_timeout_s or timeout_s):
                assert self._process.pid
                os.kill(self._process.pid, _DUMP_STACK)
                time.sleep(0.5)
                return CheckOutcome("failed", f"timed out after {format_duration(limit_s)}{self._last_place()}")
        return CheckOutcome("abandoned")

    def log_tail(self) -> str:
        return "\n".join(self._log_path.read_text("utf-8", "replace").splitlines()[-_LINES_SHOWN:])

    def close(self) -> None:
        self._process.kill()
        self._process.join(_EXIT_S)

    def _last_place(self) -> str:
        frames = _INNERMOST_FRAME.findall(self._log_path.read_text("utf-8", "replace"))
        return ", at {}:{} in {}".format(*frames[-1]) if frames else ""


def _serve(context: CheckContext, pipe: Connection, log_path: Path, supervisor_pid: int) -> None:
    exit_with_parent(supervisor_pid)
    log = open(log_path, "a", buffering=1, encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = log
    faulthandler.enable(log, all_threads=False)
    faulthandler.register(_DUMP_STACK, log, all_threads=False)
    while True:
        pipe.send(_run(pipe.recv(), context, pipe))


def _run(check: Check, context: CheckContext, pipe: Connection) -> CheckOutcome:
    try:
        if check.compiles and context.hardware.compiles:
            pipe.send(COMPILING_TIMEOUT_S)
        run = pkgutil.resolve_name(f"{__package__}.{check.function}")
        return CheckOutcome("passed", figures=run(context, *check.arguments))
    except CheckSkipped as reason:
        return CheckOutcome("skipped", str(reason))
    except (CheckFailed, UserError) as failure:
        return CheckOutcome("failed", str(failure))
    except Exception as error:
        traceback.print_exc()
        return CheckOutcome("failed", " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_CAUSE_LENGTH])
