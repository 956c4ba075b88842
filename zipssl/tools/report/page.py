"""What goes on the page. The template escapes every value, and only the charts are passed as markup."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from zipssl.config import flag
from zipssl.messages import format_duration
from zipssl.tools.report.charts import COLOURS, Plot, draw_cluster_use, draw_metric
from zipssl.tools.report.reading import Contents, Run
from zipssl.tools.report.records import Event

_STAGES = {"pretrain": "Pretraining", "finetune": "Fine-tuning"}
_PLOTS = (
    Plot("Loss", "loss", "per frame"),
    Plot(
        "Accuracy", "masked_accuracy", "of masked frames; dotted: the commonest label", "commonest_accuracy", True, True
    ),
    Plot("CTC loss", "ctc_loss", "per frame"),
    Plot("Pruned transducer loss", "pruned_loss", "per frame"),
    Plot("Simple transducer loss", "simple_loss", "per frame"),
    Plot("Attention loss", "attention_loss", "per frame"),
    Plot("Learning rate", "lr", from_zero=True),
    Plot("Throughput", "audio_s_per_s", "seconds of audio per second", from_zero=True),
    Plot("Loss scale", "loss_scale", "of fp16"),
)
_EVENTS_SHOWN = 5  # of each kind but rollbacks, for each run


def render(contents: Contents) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "duration": format_duration, "file_name": lambda path: Path(path).name}
    stages = [
        _stage(stage, runs)
        for stage in _STAGES
        if (runs := [run for run in contents.runs if run.folder.stage == stage])
    ]
    labels = [
        {
            "name": name,
            "record": record,
            "most_bits": math.log2(len(record.counts)),
            "chart": draw_cluster_use(record.counts, f"labels{index}"),
        }
        for index, (name, record) in enumerate(contents.labels.items())
    ]
    decodings = [(run, split, decoding) for run in contents.runs for split, decoding in run.decodings.items()]
    return environment.get_template("page.html").render(
        contents=contents, stages=stages, labels=labels, decodings=decodings, written=time.strftime("%Y-%m-%d %H:%M %Z")
    )


def _stage(stage: str, runs: Sequence[Run]) -> dict[str, Any]:
    coloured = list(zip(runs, itertools.cycle(COLOURS)))
    charts = [(plot, draw_metric(plot, coloured, f"{stage}{plot.metric}")) for plot in _PLOTS]
    return {
        "id": stage,
        "title": _STAGES[stage],
        "rows": [_row(run, colour) for run, colour in coloured],
        "charts": [(plot, chart) for plot, chart in charts if chart],
        "event_kinds": {event.kind for run in runs for event in run.events},
        "settings": _settings(runs),
    }


def _row(run: Run, colour: str) -> dict[str, Any]:
    speeds = [speed for line in run.metrics if (speed := line.get("audio_s_per_s"))]
    events = _events_shown(run.events)
    return run.summary() | {
        "run": run,
        "colour": colour,
        "speed": statistics.median(speeds) if speeds else None,
        "events": events,
        "events_hidden": len(run.events) - len(events),
    }


def _events_shown(events: Sequence[Event]) -> list[Event]:
    places: dict[str, list[int]] = {}
    for place, event in enumerate(events):
        places.setdefault(event.kind, []).append(place)
    shown = (each if kind == "rollback" else each[-_EVENTS_SHOWN:] for kind, each in places.items())
    return [events[place] for place in sorted(itertools.chain(*shown))]


def _settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """A row for each flag that any run has a value for, those that differ first."""
    rows = []
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [_flag_value(run.settings.get(name)) for run in runs]
        if any(values):
            rows.append({"flag": flag(name), "cells": values, "differs": len(set(values)) > 1})
    return sorted(rows, key=lambda row: not row["differs"])


def _flag_value(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _number(value: float | None, form: str = ",.0f") -> str:
    return "–" if value is None else format(value, form)
