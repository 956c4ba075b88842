"""`zipssl selftest`."""

import time
from collections import Counter

from zipssl.command import Command
from zipssl.messages import format_count
from zipssl.processes import is_first_process
from zipssl.tools.selftest.checks import CHECKS, choose_checks
from zipssl.tools.selftest.results import CheckReport, SelftestReport
from zipssl.tools.selftest.settings import SelftestSettings

_START_TIMEOUT_S, _PRINTING_S = 600.0, 2.0
_NAME_WIDTH = max(len(check.name) for check in CHECKS)


def selftest(settings: SelftestSettings) -> SelftestReport | None:
    checks = choose_checks(settings.checks, settings.skip)
    from zipssl.tools.selftest.supervisor import Supervisor
    from zipssl.train.distributed import count_ranks, launch

    # Only torch has been imported, and no device has been opened, so CUDA will work after a fork.
    world_size, _ = count_ranks(settings.world_size)
    report = launch(lambda *rank: Supervisor(settings, *rank).run(checks), world_size, _START_TIMEOUT_S, fork=True)
    if not (report["ok"] or is_first_process()):
        # Every node must fail, or it would wait minutes for the others. torchrun then kills the first rank too,
        # so give that one time to print.
        time.sleep(_PRINTING_S)
        raise SystemExit(1)
    return report if is_first_process() else None


def describe_selftest(report: SelftestReport) -> str:
    counts = Counter(check["status"] for check in report["checks"])
    tally = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    return "\n".join([*map(_line, report["checks"]), f"{tally}, on {format_count(report['world_size'], 'rank')}."])


def _line(check: CheckReport) -> str:
    figures = {name: value for name, value in check.get("figures", {}).items() if not isinstance(value, list)}
    details = check.get("cause") or ", ".join(f"{name} {_shown(value)}" for name, value in figures.items())
    return f"{check['status'].replace('failed', 'FAILED'):<7} {check['name']:<{_NAME_WIDTH}}  {details}"


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


COMMAND = Command(SelftestSettings, selftest, describe_selftest, has_failed=lambda report: not report["ok"])
