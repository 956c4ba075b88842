"""A check's result as a line."""

from collections.abc import Mapping
from typing import Any

from zipssl.tools.selftest.catalogue import CHECKS

_NAME_WIDTH = max(len(check.name) for check in CHECKS)


def describe_check(check: Mapping[str, Any]) -> str:
    figures = {name: value for name, value in check.get("figures", {}).items() if not isinstance(value, list)}
    details = check.get("cause") or ", ".join(f"{name} {_shown(value)}" for name, value in figures.items())
    status = "FAILED" if check["status"] == "failed" else check["status"]
    return f"{status:<7} {check['name']:<{_NAME_WIDTH}}  {details}"


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return str(value).lower() if isinstance(value, bool) else str(value)
