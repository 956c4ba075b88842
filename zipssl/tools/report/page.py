"""Filling in page.html. The template escapes every value, and only the charts are passed as markup."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from zipssl.config import flag
from zipssl.messages import format_count, format_duration
from zipssl.tools.report.charts import COLOURS, Plot, draw_cluster_use, draw_metric
from zipssl.tools.report.records import EventRecord, LabelsRecord
from zipssl.tools.report.run_logs import RunLog

_TITLES = {"pretrain": "Pretraining", "finetune": "Fine-tuning"}
_STAGE_PLOTS = (
    Plot("Loss", "loss", "per frame"),
    Plot(
        "Accuracy", "masked_accuracy", "of masked frames; dotted: the commonest label", "commonest_accuracy", True, True
    ),
    Plot("CTC loss", "ctc_loss", "per frame"),
    Plot("Pruned transducer loss", "pruned_loss", "per frame"),
    Plot("Simple transducer loss", "simple_loss", "per frame"),
    Plot("Attention loss", "attention_loss", "per frame"),
)
_LOOP_PLOTS = (
    Plot("Learning rate", "lr", from_zero=True),
    Plot("Throughput", "audio_s_per_s", "seconds of audio per second", from_zero=True),
    Plot("Loss scale", "loss_scale", "of fp16"),
)
_LOOP_METRICS = ("update", "epoch", "hours", *(plot.metric for plot in _LOOP_PLOTS))
_EVENTS_SHOWN = 5  # of each kind but rollbacks, for each run


def render_page(runs: Sequence[RunLog], labels: Mapping[str, LabelsRecord], unreadable: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "counted": format_count, "duration": format_duration, "log2": math.log2}
    environment.filters |= {"file_name": lambda path: Path(path).name, "latest": _latest_events}
    return environment.get_template("page.html").render(
        runs=runs,
        sections=[_section(stage, list(group)) for stage, group in itertools.groupby(runs, lambda run: run.stage)],
        labels=[(name, record, draw_cluster_use(record.counts, f"labels {name!a}")) for name, record in labels.items()],
        unreadable=unreadable,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
    )


def _section(stage: str, runs: Sequence[RunLog]) -> dict[str, object]:
    """The runs of one stage. For a user's own task, every metric that it logged gets a chart."""
    logged = dict.fromkeys(name.removeprefix("valid_") for run in runs for line in run.metrics for name in line)
    task_plots = [Plot(name.replace("_", " ").capitalize(), name) for name in logged if name not in _LOOP_METRICS]
    plots = [*(_STAGE_PLOTS if stage in _TITLES else task_plots), *_LOOP_PLOTS]
    colours = dict(zip(runs, itertools.cycle(COLOURS)))
    return {
        "stage": stage,
        "title": _TITLES.get(stage, stage),
        "runs": colours,
        "task_metrics": [plot.metric for plot in task_plots if plot.metric != "loss"],
        "charts": [(plot, chart) for plot in plots if (chart := draw_metric(plot, colours, f"{stage!a}{plot!a}"))],
        "event_kinds": {event.kind for run in runs for event in run.events},
        "settings": _settings_table(runs),
    }


def _latest_events(events: Sequence[EventRecord]) -> list[EventRecord]:
    seen, shown = Counter[str](), []
    for event in reversed(events):
        seen[event.kind] += 1
        if event.kind == "rollback" or seen[event.kind] <= _EVENTS_SHOWN:
            shown.append(event)
    return shown[::-1]


def _settings_table(runs: Sequence[RunLog]) -> list[dict[str, object]]:
    """A row for each flag that any run has a value for, those that differ first."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    cells = {flag(name): [_flag_value(run.settings.get(name)) for run in runs] for name in names}
    rows = [{"flag": name, "cells": row, "differs": len(set(row)) > 1} for name, row in cells.items() if any(row)]
    return sorted(rows, key=lambda row: not row["differs"])


def _flag_value(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _number(value: float | None, form: str = ",.0f") -> str:
    return "–" if value is None else format(value, form)
