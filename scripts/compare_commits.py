"""`scripts/compare-commits A [B]`: the check that a refactoring changed no number."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from scripts.checkouts import Checkout, checked_out, write_tones
from zipssl.command import Command
from zipssl.config import REQUIRED, option
from zipssl.messages import format_count, say

Arrays = Mapping[str, np.ndarray]

# Twelve updates of several micro-batches reach ScaledAdam's scale updates and its clipping.
_TRAINING = (
    "--num-updates 12 --batch-duration 8 --max-duration 4 --log-interval 1 --device cpu --num-workers 0 --tensorboard 0"
)
_ALL_HEADS = "--use-ctc 1 --use-transducer 1 --use-attention-decoder 1"
# `tiny` has no stack at the full rate, and its stacks are equally wide. The second encoder covers both.
_ENCODERS = {
    "fbank": "--model tiny --frontend fbank",
    "waveform": "--model tiny --frontend waveform --downsampling-factor 1,4,2 --encoder-dim 32,48,40 "
    "--encoder-unmasked-dim 24 --feedforward-dim 64 --dropout-input 0.1",
}
_PRECISIONS = {"fbank": "auto", "waveform": "fp32"}


@dataclass(frozen=True)
class CompareSettings:
    """Label, pretrain and fine-tune briefly with two commits, on the CPU. Exit with 1 unless every bit is the same."""

    a: str = option(REQUIRED, "a commit, branch or tag", positional=True)
    b: str | None = option(None, "another (default: the working tree)", positional=True)


class PartResult(TypedDict):
    compared: int
    first_difference: str | None


def run(settings: CompareSettings) -> dict[str, PartResult]:
    with checked_out(settings.a) as a, checked_out(settings.b) as b, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tones(folder / "corpus", num_train=24, num_dev=4, max_words=9)
        first, second = (dict(_run_stages(each, folder / side)) for side, each in {"a": a, "b": b}.items())
    return {
        part: PartResult(compared=len(first[part]), first_difference=first_difference(first[part], second[part]))
        for part in first
    }


def first_difference(a: Arrays, b: Arrays) -> str | None:
    """Bits are compared, so 0.0 differs from -0.0, and a NaN equals the same NaN."""
    for name in {**a, **b}:
        if name not in a or name not in b:
            return f"{name} is only in {'A' if name in a else 'B'}"
        x, y = a[name], b[name]
        if (x.dtype, x.shape) != (y.dtype, y.shape):
            return f"{name} is {x.dtype} {x.shape} in A, and {y.dtype} {y.shape} in B"
        if x.tobytes() != y.tobytes():
            return f"{name} differs by up to {np.abs(x.astype(float) - y.astype(float)).max():.3g}"
    return None


def _run_stages(checkout: Checkout, folder: Path) -> Iterator[tuple[str, Arrays]]:
    def zipssl(command: str) -> None:
        say(f"{checkout.name}: zipssl {command}")
        checkout.zipssl(*command.split(), cwd=folder)

    folder.mkdir()
    zipssl("prepare ../corpus/train --dev ../corpus/dev")
    zipssl("kmeans --num-clusters 12 --num-workers 0")
    yield "labels", _read_labels(folder / "data/manifests/labels")
    for frontend, encoder in _ENCODERS.items():
        stages = {"pretrain": encoder, "finetune": f"--init {frontend}/pretrain/pretrain.pt {_ALL_HEADS}"}
        for stage, flags in stages.items():
            zipssl(f"{stage} --exp-dir {frontend}/{stage} {flags} --precision {_PRECISIONS[frontend]} {_TRAINING}")
            exp_dir = folder / frontend / stage
            weights = torch.load(exp_dir / f"{stage}.pt", weights_only=True)["model"]
            yield f"{frontend} {stage} losses", _read_losses(exp_dir / "metrics.jsonl")
            yield f"{frontend} {stage} weights", {name: tensor.numpy() for name, tensor in weights.items()}


def _read_labels(label_dir: Path) -> Arrays:
    with np.load(label_dir / "codebook.npz") as codebook:
        arrays = {f"codebook {name}": codebook[name] for name in codebook if name != "header"}
    shards = sorted(label_dir.glob("*/*.labels"))
    return arrays | {str(path.relative_to(label_dir)): np.fromfile(path, np.uint8) for path in shards}


def _read_losses(metrics_path: Path) -> Arrays:
    return {
        f"{name} at update {line['update']}": np.array(value, float)
        for line in map(json.loads, metrics_path.read_text().splitlines())
        for name, value in line.items()
        if name.endswith("loss")
    }


def _has_difference(result: dict[str, PartResult]) -> bool:
    return any(part["first_difference"] for part in result.values())


def _describe(result: dict[str, PartResult]) -> str:
    lines = [
        f"{name:26} {part['first_difference'] or 'the same bits in ' + format_count(part['compared'], 'tensor')}"
        for name, part in result.items()
    ]
    return "\n".join([*lines, "The commits differ." if _has_difference(result) else "Every bit is the same."])


COMMAND = Command(CompareSettings, run, _describe, has_failed=_has_difference)

if __name__ == "__main__":
    COMMAND.main(prog="scripts/compare-commits")
