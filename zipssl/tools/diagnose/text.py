"""A diagnosis for the terminal."""

import math
import textwrap
from collections.abc import Mapping, Sequence

from zipssl.messages import format_duration
from zipssl.tools.diagnose.compare import Comparison
from zipssl.tools.diagnose.diagnosis import Diagnosis, ModuleStats
from zipssl.tools.diagnose.findings import Finding
from zipssl.tools.diagnose.groups import parts_of
from zipssl.tools.diagnose.stats import TensorStats

_WIDTH = 120


def describe_diagnosis(diagnosis: Diagnosis, top: int) -> str:
    parts = _table("Parts", {name: _cells(diagnosis.module(name)) for name in parts_of(diagnosis.leaves)})
    suspects = _table("Modules, the most suspect first", {each.name: _cells(each) for each in diagnosis.ranked[:top]})
    return f"{_heading(diagnosis)}\n\n{parts}\n\n{suspects}"


def describe_comparison(comparison: Comparison, top: int) -> str:
    rows, pair = {}, (comparison.first, comparison.other)
    for name in comparison.ranked[:top]:
        change, (before, after) = comparison.changes[name], (_cells(each.module(name)) for each in pair)
        rows[name] = {"change": _number(change.change), "cosine": _number(change.cosine, "{:.3f}")}
        rows[name] |= {key: f"{before[key]} > {after[key]}" for key in ("weight rms", "output rms", "importance")}
    return "\n".join([*map(_heading, pair), "", _table("Changed most", rows)])


def describe_findings(findings: Sequence[Finding]) -> str:
    wrapper = textwrap.TextWrapper(_WIDTH, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    lines = (wrapper.fill(f"{'PROBLEM:' if each.level == 'problem' else '-'} {each.text}") for each in findings)
    return "\n".join(["Findings", *lines])


def _heading(diagnosis: Diagnosis) -> str:
    inspected, data = diagnosis.inspected, diagnosis.data
    update = "" if inspected.update is None else f", update {inspected.update:,}"
    loss = f"; loss {diagnosis.measured.loss:.4g} per frame" if data.task else ""
    return (
        f"{inspected.path}: {inspected.stage}{update}, {inspected.num_parameters / 1e6:.3g}M parameters\n"
        f"  run in fp32 on {format_duration(data.seconds)} of {data.source}{loss}"
    )


def _cells(module: ModuleStats) -> dict[str, str]:
    def shown(stats: TensorStats, value: float) -> str:
        return "NaN/inf" if stats.non_finite else _number(value)

    return {
        "size": _number(module.size_factor, "{:.3g}x"),
        "weight rms": shown(module.weights, module.weights.rms),
        "output rms": shown(module.activations, module.activations.rms),
        "output max": shown(module.activations, module.activations.abs_max),
        "grad rms": shown(module.gradients, module.gradients.rms),
        "importance": _number(module.importance, "{:.2%}"),
    }


def _number(value: float, form: str = "{:.3g}") -> str:
    return "-" if math.isnan(value) else form.format(value)


def _table(title: str, rows: Mapping[str, Mapping[str, str]]) -> str:
    cells = [[title, *next(iter(rows.values()))], *([f"  {name}", *row.values()] for name, row in rows.items())]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in cells)
