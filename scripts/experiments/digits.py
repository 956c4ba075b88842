"""Digits from 120 transcripts, pretrained and not: `python -m scripts.experiments.digits FSDD_DIR OUT`."""

import statistics
import sys
from pathlib import Path

from scripts.experiments.corpora import digits
from zipssl.stages import run_stage

SEEDS = (1, 2, 3)
SCRATCH_UPDATES = 1200  # these take a little longer than labelling, pretraining and fine-tuning together


def main(fsdd: Path, out: Path) -> None:
    data = ["--manifest-dir", digits(fsdd, out / "manifests", tuning=False)]

    def wer(folder: Path, *flags: object) -> float:
        model = run_stage("finetune", [*data, "--exp-dir", folder, *flags])["checkpoint"]
        return float(run_stage("decode", [*data, "--checkpoint", model])["wer"])

    rates: dict[str, list[float]] = {"pretrained": [], "from scratch": []}
    for seed in SEEDS:
        folder = out / f"seed-{seed}"
        labelled = [*data, "--seed", seed, "--label-dir", folder / "labels"]
        run_stage("kmeans", labelled)
        encoder = run_stage("pretrain", [*labelled, "--exp-dir", folder / "pretrain"])["checkpoint"]
        rates["pretrained"].append(wer(folder / "finetune", "--seed", seed, "--init", encoder))
        rates["from scratch"].append(wer(folder / "scratch", "--seed", seed, "--num-updates", SCRATCH_UPDATES))
    for name, values in rates.items():
        print(f"{name}: WER {statistics.mean(values):.1f}% ({', '.join(f'{value:.1f}' for value in values)})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
