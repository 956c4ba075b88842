"""The plot of error against the length of pretraining."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from zipssl.tools.stages import StageResult


def plot_lengths(runs: Sequence[StageResult], baseline: StageResult, path: Path) -> None:
    figure, updates = Figure(figsize=(6, 3.4), layout="constrained"), [run["pretrain"]["updates"] for run in runs]
    axes = figure.subplots()
    for key, search, colour in (("greedy", "greedy", "tab:orange"), ("sets", "with the language model", "tab:blue")):
        axes.plot(updates, [run[key]["test"]["cer"] for run in runs], "o-", color=colour, label=f"pretrained, {search}")
        axes.axhline(baseline[key]["test"]["cer"], color=colour, linestyle=":", label=f"from scratch, {search}")
    axes.set(xscale="log", xlabel="updates of pretraining", ylabel="CER (%), with 16 min transcribed")
    axes.set_xticks(updates, [f"{count:,}" for count in updates])
    axes.set_xticks([], minor=True)
    figure.legend(loc="outside upper center", ncols=2, fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "zipssl"}):
        figure.savefig(path, metadata={"Date": None})
