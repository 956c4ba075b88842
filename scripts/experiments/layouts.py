"""Plot one run on three layouts, beside half its batch: `python -m scripts.experiments.layouts MANIFEST_DIR`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from zipssl.tools.stages import run_stage
from zipssl.train.metrics import METRICS_NAME, read_lines

PICTURE = Path(__file__).resolve().parents[2] / "docs" / "layouts.png"
_SHARED = (
    "--model tiny --mask-length 10 --spectral-jitter 0 --precision fp32 --max-duration 10 --num-epochs 2 --base-lr 0.04"
)
_RUNS: dict[str, tuple[str, dict[str, float | str]]] = {
    "1 rank × 4": ("--world-size 1 --accum-grad 4 --log-interval 4", {"linewidth": 7, "color": "#bcd7f0"}),
    "2 ranks × 2": ("--world-size 2 --accum-grad 2 --log-interval 4", {"linewidth": 3, "color": "#2b7bba"}),
    "4 ranks × 1": ("--world-size 4 --accum-grad 1 --log-interval 4", {"linestyle": ":", "color": "#0b1f33"}),
    "1 rank × 2: half the batch": ("--world-size 1 --accum-grad 2 --log-interval 8", {"color": "#d95f02"}),
}


def main(manifest_dir: str) -> None:
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, (flags, style) in _RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            places = ["--manifest-dir", manifest_dir, "--exp-dir", folder]
            run_stage("pretrain", [*places, *f"{_SHARED} {flags}".split()])
            lines = read_lines(Path(folder, METRICS_NAME))[:-1]  # the last update is a partial one
        hours, losses = np.array([[line["hours"], line["loss"]] for line in lines]).T
        axes.plot(60 * hours, losses, label=name)[0].update(style)
        print(f"{name}: loss {lines[-1]['loss']:.6f} at update {lines[-1]['update']}")
    axes.set(xlabel="minutes of audio", ylabel="loss per masked frame", title="The batch sets the run, not the layout")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="ranks × micro-batches of 10 s", frameon=False)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
