"""`zipssl selftest`."""

import time
from collections import Counter
from functools import partial
from typing import Any

from zipssl.command import Command
from zipssl.processes import is_first_process
from zipssl.tools.selftest.catalogue import choose
from zipssl.tools.selftest.settings import SelftestSettings
from zipssl.tools.selftest.text import describe_check

_START_TIMEOUT_S, _PRINTING_S = 600.0, 2.0


def run(settings: SelftestSettings) -> dict[str, Any]:
    checks = choose(settings.checks, settings.skip)
    from zipssl.tools.selftest.supervisor import supervise
    from zipssl.train.distributed import count_ranks, launch

    # Nothing but torch has been imported, and no device has been looked for, so CUDA will work after a fork.
    world_size, _ = count_ranks(settings.world_size)
    result = launch(partial(supervise, settings, checks), world_size, _START_TIMEOUT_S, fork=True)
    if is_first_process():
        return result
    if not result["ok"]:
        # A node that ended well would wait minutes for those that did not. torchrun ends all at the first failure,
        # so the first rank gets a moment to print.
        time.sleep(_PRINTING_S)
        raise SystemExit(1)
    return {}


def describe(result: dict[str, Any]) -> str:
    counts = Counter(check["status"] for check in result["checks"])
    tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    return "\n".join([*map(describe_check, result["checks"]), f"{tally}, on {result['world_size']} rank(s)."])


COMMAND = Command(SelftestSettings, run, describe, has_failed=lambda result: not result["ok"])
