"""Taking one rank through the checks, in step with the other ranks, whatever happens to a check.

A supervisor never touches a device. Its worker runs the checks, and is replaced on every rank after any failure, as
a crash, a hang or a CUDA error leaves a process and its process group useless. Supervisors talk through the
launcher's store, so they need neither the collectives nor the shared folder that they test.
"""

import json
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zipssl.errors import UserError
from zipssl.messages import say
from zipssl.tools.selftest.catalogue import ALL_REDUCE, Check
from zipssl.tools.selftest.context import Context
from zipssl.tools.selftest.merging import merge
from zipssl.tools.selftest.outcome import Outcome
from zipssl.tools.selftest.settings import COMPILING_TIMEOUT_S, SelftestSettings
from zipssl.tools.selftest.worker import Worker
from zipssl.train.distributed import RankGroup

_GRACE_S = 3.0  # for a rank to reach its own outcome once another has failed
_POLL_S = 0.02


def supervise(
    settings: SelftestSettings, checks: Sequence[Check], ranks: RankGroup, stop: threading.Event
) -> dict[str, Any]:
    """The report, which is the same on every rank."""
    try:
        report = _Supervisor(settings, ranks, stop).run(checks)
    except KeyboardInterrupt:
        raise UserError("the self-test was stopped", "Repeat the command, or give --checks for a part") from None
    ok = all(check["status"] != "failed" for check in report)
    return {"ok": ok, "world_size": ranks.world_size, "checks": report}


class _Supervisor:
    def __init__(self, settings: SelftestSettings, ranks: RankGroup, stop: threading.Event) -> None:
        self._settings, self._ranks, self._stop = settings, ranks, stop
        self._store: Any = ranks.store or dist.HashStore()
        self._worker: Worker | None = None
        self._failed: list[str] = []
        self._patience_s = 2 * (settings.timeout or 0) + COMPILING_TIMEOUT_S  # with another rank's supervisor

    def run(self, checks: Sequence[Check]) -> list[dict[str, Any]]:
        report = []
        with self._folders() as (own_folder, shared_folder):
            context = Context(self._settings, self._ranks, own_folder, shared_folder)
            try:
                for check in checks:
                    report.append(self._entry(check, context))
            finally:
                self._dismiss_worker()
            self._exchange("end", None)  # no rank is using the shared folder any more
        # The first rank's exit status makes torchrun end the others, and may take the store with it.
        self._store.set(f"left/{self._ranks.rank}", "")
        if self._ranks.is_first:
            self._wait_for("left")
        return report

    @contextmanager
    def _folders(self) -> Iterator[tuple[Path, Path | None]]:
        """This rank's own, and one that every rank sees, if there is one."""
        parent = self._settings.scratch_dir
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="zipssl-selftest-", dir=parent, ignore_cleanup_errors=True) as name:
            own = Path(name).resolve()
            firsts = Path(self._exchange("folder", str(own))[0])
            is_shared = all(self._exchange("sees", firsts.parent == own.parent and firsts.is_dir()))
            yield own / "own", firsts / "shared" if is_shared else None

    def _entry(self, check: Check, context: Context) -> dict[str, Any]:
        started = time.monotonic()
        if missing := [name for name in check.needs if name in self._failed]:
            outcome = Outcome("skipped", f"the check `{missing[0]}` failed")
        else:
            outcomes = self._exchange(check.name, asdict(self._own_outcome(check, context)))
            outcome = merge([Outcome(**each) for each in outcomes], check.merge)
            if outcome.status == "passed" and ALL_REDUCE in self._failed:
                outcome.figures["each_rank_alone"] = True
        if outcome.status == "failed":
            self._failed.append(check.name)
            self._dismiss_worker()
        seconds = round(time.monotonic() - started, 1)
        if self._ranks.is_first:
            say(f"{check.name}: {outcome.status} in {seconds:g} s" + f": {outcome.cause}" * bool(outcome.cause))
        details = {"figures": outcome.figures} if outcome.status == "passed" else {"cause": outcome.cause}
        return {"name": check.name, "status": outcome.status, **details, "seconds": seconds}

    def _own_outcome(self, check: Check, context: Context) -> Outcome:
        if self._worker and self._worker.name != check.process:
            self._dismiss_worker()
        worker = self._worker = self._worker or Worker(check.process, self._fresh(context, check.name))
        worker.start(check)
        alarm, give_up_at = f"alarm/{check.name}", None
        while (outcome := worker.poll(_POLL_S)) is None:
            self._check_stop()
            if give_up_at is None and self._store.check([alarm]):
                give_up_at = time.monotonic() + _GRACE_S
            if give_up_at is not None and time.monotonic() > give_up_at:
                return Outcome("abandoned")
        if outcome.status == "failed":
            self._store.set(alarm, "")
            if log := worker.log_tail():
                say(f"--- the last output of `{check.name}` on rank {self._ranks.rank}:\n{log}\n---")
        return outcome

    def _fresh(self, context: Context, name: str) -> Context:
        """A new worker's ranks meet under keys of their own. Where they cannot talk, each goes on alone."""
        if ALL_REDUCE in self._failed:
            return replace(context, ranks=replace(self._ranks, rank=0, world_size=1), shared_folder=context.own_folder)
        if self._ranks.world_size == 1:
            return replace(context)
        store = dist.PrefixStore(f"worker/{name}", self._store.clone())
        timeout_s = self._patience_s  # a hang is for the supervisor to name
        return replace(context, ranks=replace(self._ranks, store=store, timeout_s=timeout_s))

    def _dismiss_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def _exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's value."""
        self._store.set(f"{topic}/{self._ranks.rank}", json.dumps(value))
        return [json.loads(self._store.get(key)) for key in self._wait_for(topic)]

    def _wait_for(self, topic: str) -> list[str]:
        keys = [f"{topic}/{rank}" for rank in range(self._ranks.world_size)]
        deadline = time.monotonic() + self._patience_s
        while not self._store.check(keys):
            self._check_stop()
            if time.monotonic() > deadline:
                lost = [str(rank) for rank, key in enumerate(keys) if not self._store.check([key])]
                raise UserError(f"rank(s) {', '.join(lost)} stopped answering", "Look at their hosts and their logs")
            time.sleep(_POLL_S)
        return keys

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise KeyboardInterrupt
