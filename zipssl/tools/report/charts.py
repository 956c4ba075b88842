"""Charts as inline SVG. Users' names stay out of matplotlib, which reads `$` as maths and lacks most scripts."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from numpy.typing import NDArray

from zipssl.tools.report.records import MetricsLine
from zipssl.tools.report.run_logs import RunLog

# These stay apart for most colour-blind readers, on a light or a dark page.
COLOURS = ("#2f7ed8", "#e8861c", "#14a085", "#c75fa8", "#8a6fdf", "#a39200", "#4fb6d6", "#9a6b4f")
_ALARM, _GREY = "#e0453a", "#8a919c"
_MAX_POINTS = 400
_LOG_FROM_RATIO = 12  # values that span a larger ratio get a logarithmic axis
_STYLE_PATH = Path(__file__).with_suffix(".mplstyle")


@dataclass(frozen=True)
class Plot:
    title: str
    metric: str
    note: str = ""
    baseline: str | None = None  # another metric, drawn dotted
    is_share: bool = False
    from_zero: bool = False


def draw_metric(plot: Plot, colours: Mapping[RunLog, str], salt: str) -> Markup | None:
    """Each run in its colour, against hours of audio. None if no run has logged the metric.

    `salt` must differ between the charts of a page, so that the ids of their elements do.
    """
    names = (plot.metric, f"valid_{plot.metric}")
    values = np.concatenate([_curve(run.metrics, name)[1] for run in colours for name in names])
    values = values[np.isfinite(values)]
    if not len(values):
        return None
    with matplotlib.rc_context({"svg.hashsalt": salt}, _STYLE_PATH):
        axes, tooltips = _new_axes("hours of audio"), dict[str, str]()
        if not plot.from_zero and 0 < _LOG_FROM_RATIO * values.min() < values.max():
            axes.set_yscale("log")
            decades = math.log10(values.max() / values.min())
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 3 else (1,), numticks=12))
            axes.yaxis.set_minor_locator(NullLocator())
        for run, colour in colours.items():
            _draw_curves(axes, plot, run, colour)
        low, high = (0, 1.08 * axes.dataLim.y1 or 1) if plot.from_zero else axes.get_ylim()
        for run, colour in colours.items():
            _draw_events(axes, plot, run, colour, tooltips)
        # Updates that were rolled back may reach any height, which would flatten the other curves.
        axes.set_ylim(low, min(max(high, axes.dataLim.y1), high + (high - low) / 2))
        axes.set_xlim(0, 1.02 * max(axes.dataLim.x1, 1e-9))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{100 * y:.3g}%" if plot.is_share else _tick(y)))
        return _svg(axes, plot.title, tooltips)


def draw_cluster_use(counts: Sequence[int], salt: str) -> Markup:
    shares = np.sort(counts)[::-1] / sum(counts)
    with matplotlib.rc_context({"svg.hashsalt": salt}, _STYLE_PATH):
        axes = _new_axes("clusters, commonest first")
        axes.stairs(shares, fill=True, color=COLOURS[0], alpha=0.75)
        axes.axhline(1 / len(shares), color=_GREY, linestyle=":", linewidth=1.4)
        axes.set_xlim(0, len(shares))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{100 * y:.3g}%"))
        return _svg(axes, "Each cluster's share of the frames", {})


def _draw_curves(axes: Axes, plot: Plot, run: RunLog, colour: str) -> None:
    hours, values = _binned_curve(run.metrics, plot.metric)
    if values.shape[1] > 1:  # a long run is drawn as means, over a band that keeps every spike
        axes.fill_between(hours.mean(1), values.min(1), values.max(1), color=colour, alpha=0.22, linewidth=0)
    axes.plot(hours.mean(1), values.mean(1), color=colour, linewidth=1.5, marker="." if values.count() < 3 else None)
    if plot.baseline:
        axes.plot(*_binned_curve(run.metrics, plot.baseline).mean(2), color=colour, linewidth=1.1, linestyle=":")
    valid = _curve(run.metrics, f"valid_{plot.metric}")
    size = 6.5 if valid.shape[1] < 40 else 3.5
    axes.plot(*valid, "o", color=colour, markersize=size, markeredgecolor="white", markeredgewidth=size / 7, zorder=4)


def _draw_events(axes: Axes, plot: Plot, run: RunLog, colour: str, tooltips: dict[str, str]) -> None:
    top = axes.get_xaxis_transform()
    for event in run.rollbacks:
        start = [line for line in run.metrics if (line["hours"] or 0) <= event.to_hours][-1:]
        abandoned = _binned_curve([*start, *event.abandoned], plot.metric).mean(2)
        axes.plot(*abandoned, color=colour, linewidth=1.2, linestyle="--", alpha=0.6)
        axes.axvspan(event.to_hours, event.hours, color=_ALARM, alpha=0.08, linewidth=0)
        axes.axvline(event.hours, color=_ALARM, linewidth=0.9, alpha=0.7)
        tooltips[name := f"tip{len(tooltips)}"] = f"{run.name}: {event.text}"
        [marker] = axes.plot([event.hours], [1], "v", transform=top, clip_on=False, gid=name, zorder=5)
        marker.set(markersize=9, markeredgecolor=_ALARM, markerfacecolor=colour, markeredgewidth=1.4)
    skipped = [event.hours for event in run.events if event.kind == "skipped_update"]
    if skipped and plot.metric == "loss":
        axes.plot(skipped, [0] * len(skipped), "x", color=_ALARM, markersize=5, transform=top, clip_on=False)


def _curve(lines: Sequence[MetricsLine], metric: str) -> NDArray[np.float64]:
    """Hours and values, (2, points). Null becomes NaN, which leaves a gap."""
    return np.array([(line.get("hours"), line[metric]) for line in lines if metric in line], float).reshape(-1, 2).T


def _binned_curve(lines: Sequence[MetricsLine], metric: str) -> np.ma.MaskedArray:
    """Hours and values, (2, bins, points per bin), with those that are not finite masked."""
    curve = _curve(lines, metric)
    size = max(1, math.ceil(curve.shape[1] / _MAX_POINTS))
    padded = np.pad(curve, [(0, 0), (0, -curve.shape[1] % size)], constant_values=np.nan)
    return np.ma.masked_invalid(padded.reshape(2, -1, size))


def _tick(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if 10 * size <= abs(value) < 1e10:
            return f"{value / size:.4g}{suffix}"
    return f"{value:,.5g}"


def _new_axes(x_label: str) -> Axes:
    axes = Figure(figsize=(5.6, 3.1)).add_axes((0.115, 0.145, 0.86, 0.815))
    axes.set_xlabel(x_label)
    axes.locator_params(nbins=6)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: _tick(x)))
    return axes


def _svg(axes: Axes, label: str, tooltips: Mapping[str, str]) -> Markup:
    """The figure as an inline element, without a fixed size, fonts, metadata or ids that could clash."""
    buffer = io.BytesIO()
    axes.figure.canvas.print_figure(buffer, format="svg", facecolor="none")
    root = ElementTree.fromstring(buffer.getvalue())
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        element[:] = [child for child in element if not child.tag.endswith(("}metadata", "}style"))]
        if element.tag == "text":
            anchors = (rule for rule in element.get("style", "").split(";") if "text-anchor" in rule)
            element.set("style", next(anchors, "").strip())
        if element.tag == "g" and (name := element.attrib.pop("id", "")) in tooltips:
            element.set("class", "recovery")
            ElementTree.SubElement(element, "title").text = tooltips[name]
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": label}
    return Markup(ElementTree.tostring(root, encoding="unicode"))
