"""A diagnosis for the terminal."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
Columns = Mapping[str, Callable[[Row], str]]
_WIDTH = 120


def _number(value: float | None, form: str = ".3g") -> str:
    return "-" if value is None or math.isnan(value) else format(value, form)


def _statistic(row: Row, kind: str, name: str) -> str:
    return "NaN/inf" if row[kind]["non_finite"] else _number(row[kind][name])


_STATISTICS: Columns = {
    "size": lambda row: _number(row["size_factor"]) + "x",
    "weight rms": lambda row: _statistic(row, "weights", "rms"),
    "output rms": lambda row: _statistic(row, "activations", "rms"),
    "output max": lambda row: _statistic(row, "activations", "abs_max"),
    "grad rms": lambda row: _statistic(row, "gradients", "rms"),
    "importance": lambda row: _number(row["importance"], ".2%"),
}


def _both(title: str) -> Callable[[Row], str]:
    return lambda row: f"{_STATISTICS[title](row)} > {_STATISTICS[title](row['other'])}"


_CHANGES: Columns = {
    "change": lambda row: _number(row["change"]),
    "cosine": lambda row: _number(row["cosine"], ".3f"),
    **{title: _both(title) for title in ("weight rms", "output rms", "importance")},
}


def describe(result: dict[str, Any]) -> str:
    top = result["top"]
    if "other" in result:
        shared = [row for row in result["modules"] if row["other"]]
        blocks = [f"{_heading(result)}\n{_heading(result['other'])}", _table("Changed most", shared[:top], _CHANGES)]
    else:
        blocks = [
            _heading(result),
            _table("Parts", result["parts"], _STATISTICS),
            _table("Modules, the most suspect first", result["modules"][:top], _STATISTICS),
        ]
    findings = [
        textwrap.fill(
            finding["text"],
            _WIDTH,
            initial_indent="  PROBLEM: " if finding["level"] == "problem" else "  - ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        for finding in result["findings"]
    ]
    return "\n\n".join([*blocks, "\n".join(["Findings", *findings])])


def _heading(result: Row) -> str:
    data = result["data"]
    update = "" if result["update"] is None else f", update {result['update']:,}"
    loss = "" if result["loss"] is None else f"; loss {result['loss']:.4g} per frame"
    return (
        f"{result['checkpoint']}: {result['stage']}{update}, {result['parameters'] / 1e6:.3g}M parameters\n"
        f"  run in fp32 on {data['seconds']:.0f} s of {data['source']}{loss}"
    )


def _table(title: str, rows: Sequence[Row], columns: Columns) -> str:
    cells = [[title, *columns], *([f"  {row['name']}", *(cell(row) for cell in columns.values())] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in cells)
