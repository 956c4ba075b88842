"""Taking one rank through the checks, in step with the other ranks, even if a check crashes or hangs.

A supervisor never touches a device. Its worker runs the checks, and is replaced on every rank after any failure, as
a crash, a hang or a CUDA error leaves a process and its process group useless. Supervisors talk through the
launcher's store, so they need neither the collectives nor the shared folder that they test.
"""

import json
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from zipssl.errors import UserError
from zipssl.messages import format_duration, say
from zipssl.tools.selftest.checks import ALL_REDUCE, Check
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckOutcome, CheckReport, SelftestReport, merge_outcomes
from zipssl.tools.selftest.settings import COMPILING_TIMEOUT_S, SelftestSettings
from zipssl.tools.selftest.worker import POLL_S, CheckWorker
from zipssl.train.distributed import RankGroup

T = TypeVar("T")


class Supervisor:
    def __init__(self, settings: SelftestSettings, ranks: RankGroup, stop: threading.Event) -> None:
        self._settings, self._ranks, self._store, self._stop = settings, ranks, ranks.store, stop
        self._worker: CheckWorker | None = None
        self._failed: list[str] = []
        self._peer_timeout_s = 2 * (settings.timeout or 0) + COMPILING_TIMEOUT_S  # longer than any check may take

    def run(self, checks: Sequence[Check]) -> SelftestReport:
        """The report is the same on every rank."""
        if parent := self._settings.scratch_dir:
            parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="zipssl-selftest-", dir=parent, ignore_cleanup_errors=True) as name:
            own = Path(name).resolve()
            first = Path(self._gather("folder", str(own))[0])
            is_shared = all(self._gather("sees", first.parent == own.parent and first.is_dir()))
            context = CheckContext(self._settings, self._ranks, own / "own", first / "shared" if is_shared else None)
            try:
                reports = [self._run_on_all_ranks(check, context) for check in checks]
            finally:
                self._close_worker()
            self._gather("end", None)  # no rank is using the shared folder any more
        # The first rank leaves last: its exit makes torchrun end the others, and may close the store.
        self._store.set(f"left/{self._ranks.rank}", "")
        if self._ranks.is_first:
            self._wait_for("left")
        return {"ok": not self._failed, "world_size": self._ranks.world_size, "checks": reports}

    def _run_on_all_ranks(self, check: Check, context: CheckContext) -> CheckReport:
        started = time.monotonic()
        if missing := [name for name in check.needs if name in self._failed]:
            status, cause, figures = CheckOutcome("skipped", f"the check `{missing[0]}` failed")
        else:
            outcomes = self._gather(check.name, self._run_on_this_rank(check, context))
            status, cause, figures = merge_outcomes([CheckOutcome(*each) for each in outcomes], check.merge)
        if status == "failed":
            self._failed.append(check.name)
            self._close_worker()
        report = CheckReport(name=check.name, status=status, seconds=round(time.monotonic() - started, 1))
        if self._ranks.is_first:
            say(f"{check.name}: {status} in {format_duration(report['seconds'])}" + f": {cause}" * bool(cause))
        figures = {**figures, "each_rank_alone": True} if ALL_REDUCE in self._failed else figures
        return {**report, "figures": figures} if status == "passed" else {**report, "cause": cause}

    def _run_on_this_rank(self, check: Check, context: CheckContext) -> CheckOutcome:
        if self._worker and self._worker.name != check.process:
            self._close_worker()
        worker = self._worker = self._worker or CheckWorker(check.process, self._worker_context(context, check.name))
        outcome = worker.run(check, lambda: self._has([f"failed/{check.name}"]))
        if outcome.status == "failed":
            self._store.set(f"failed/{check.name}", "")
            if log := worker.log_tail():
                say(f"--- the last output of `{check.name}` on rank {self._ranks.rank}:\n{log}\n---")
        return outcome

    def _worker_context(self, context: CheckContext, name: str) -> CheckContext:
        """New workers form their process group under new keys. If the all-reduce check failed, each runs alone."""
        if ALL_REDUCE in self._failed or self._ranks.world_size == 1:
            return replace(context, ranks=replace(self._ranks, rank=0, world_size=1), shared_folder=context.own_folder)
        store = dist.PrefixStore(f"worker/{name}", self._store.clone())  # type: ignore[attr-defined]
        # With this long timeout a hang is reported by the supervisor, which can say where it is.
        return replace(context, ranks=replace(self._ranks, store=store, timeout_s=self._peer_timeout_s))

    def _close_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value, after a trip through JSON."""
        self._store.set(f"{topic}/{self._ranks.rank}", json.dumps(value))
        return [json.loads(self._store.get(key)) for key in self._wait_for(topic)]

    def _wait_for(self, topic: str) -> list[str]:
        keys = [f"{topic}/{rank}" for rank in range(self._ranks.world_size)]
        deadline = time.monotonic() + self._peer_timeout_s
        while not self._has(keys):
            if time.monotonic() > deadline:
                lost = ", ".join(f"rank {rank}" for rank, key in enumerate(keys) if not self._has([key]))
                raise UserError(f"{lost} stopped answering", "Look at the log on each such host")
            time.sleep(POLL_S)
        return keys

    def _has(self, keys: list[str]) -> bool:
        """Whether the store has them all. Every wait polls this, so a stop signal ends it."""
        if self._stop.is_set():
            raise UserError("the self-test was stopped", "Repeat the command, or give --checks for a part")
        return self._store.check(keys)
