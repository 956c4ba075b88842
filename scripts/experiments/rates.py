"""The best rate for each batch and optimiser: `python -m scripts.experiments.rates FSDD_DIR OUT`."""

import sys
from pathlib import Path

from scripts.experiments import TINY_50HZ
from scripts.experiments.corpora import digits
from zipssl.tools.stages import run_stage

_SHARED = "--num-epochs 10 --crop-duration 2.56 --mask-length 10 --spectral-jitter 0 --auto-recover 0"
_TRIALS = {
    ("scaled-adam", 10): (0.02, 0.04, 0.08),
    ("scaled-adam", 40): (0.04, 0.08, 0.16),
    ("scaled-adam", 160): (0.08, 0.16, 0.32),
    ("adamw", 40): (0.001, 0.003, 0.01),
    ("muon", 40): (0.002, 0.004, 0.01),
}


def main(fsdd: Path, out: Path) -> None:
    data = ["--manifest-dir", digits(fsdd, out / "manifests", tuning=True)]
    run_stage("kmeans", data)
    for (optimizer, batch_s), rates in _TRIALS.items():
        for rate in rates:
            trial = ["--optimizer", optimizer, "--batch-duration", batch_s, "--base-lr", rate]
            folder = ["--exp-dir", out / f"{optimizer}-{batch_s}-{rate}"]
            result = run_stage("pretrain", [*data, *folder, *trial, "--config", TINY_50HZ, *_SHARED.split()])
            print(f"{optimizer}, {batch_s} s, rate {rate}: validation loss {result['valid_loss']:.2f}", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
