"""Running the shipped commands once each, and keeping their results and processor times."""

import hashlib
import json
import os
import resource
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict, cast

from zipssl.files import file_lock, write_json
from zipssl.tools.stages import run_stage

Measure = Literal["wer", "cer"]

# None of these changes the weights. They keep each command on one core, so that two experiments can share two.
_TRAINING = "--num-workers 0 --tensorboard 0 --valid-interval 100000"
_ONE_CORE = {"kmeans": "--num-workers 0", "pretrain": _TRAINING, "finetune": _TRAINING}
# The trials were run against this, whatever the defaults are.
PLAIN_TINY = "--model tiny --pred-nomask-weight 0"


class _Details(TypedDict):
    interval: list[float]


class Result(TypedDict):
    """The keys that the experiments read. A stage has only those of its own `--json`, and the first three."""

    folder: str
    minutes: float  # of processor time
    total_minutes: float  # with all the stages that led to it
    checkpoint: str
    updates: int
    rollbacks: int
    valid_loss: float
    wer: float
    cer: float
    wer_details: _Details
    cer_details: _Details


@dataclass(frozen=True)
class StageRunner:
    """Results are filed under their command line, so experiments share stages, and a repeat skips what is finished."""

    folder: Path

    def labels(self, manifests: Path, flags: str = "", teacher: Result | None = None) -> Result:
        flags += f" --teacher {teacher['checkpoint']}" if teacher else ""
        return self._run("kmeans", manifests, flags, teacher)

    def pretrain(self, manifests: Path, labels: Result, flags: str = "") -> Result:
        return self._run("pretrain", manifests, f"{flags} --label-dir {labels['folder']}", labels)

    def finetune(self, manifests: Path, encoder: Result | None, flags: str = "") -> Result:
        """Also scored on dev. Without an encoder, it trains from scratch."""
        return self._run(
            "finetune", manifests, f"{flags} --init {encoder['checkpoint']}" if encoder else flags, encoder
        )

    def _run(self, command: str, manifests: Path, flags: str, earlier: Result | None) -> Result:
        data = ["--manifest-dir", str(manifests)]
        words = [*data, *_ONE_CORE[command].split(), *flags.split()]
        folder = self.folder / f"{command}-{hashlib.sha256(' '.join(words).encode()).hexdigest()[:8]}"
        record_path = folder.with_suffix(".json")
        with file_lock(folder.with_suffix(".lock")):
            if not record_path.exists():
                os.environ["OMP_NUM_THREADS"] = "1"
                before_s = children_cpu_s()
                place = ["--label-dir" if command == "kmeans" else "--exp-dir", str(folder)]
                result = dict(run_stage(command, [*words, *place]))
                minutes = (children_cpu_s() - before_s) / 60
                if command == "finetune":
                    result |= run_stage("decode", [*data, "--checkpoint", result["checkpoint"]])
                total_minutes = minutes + (earlier["total_minutes"] if earlier else 0)
                kept = {"words": words, "folder": str(folder), "minutes": minutes, "total_minutes": total_minutes}
                write_json(record_path, result | kept)
        return cast(Result, json.loads(record_path.read_bytes()))


def rate_with_interval(result: Result, measure: Measure) -> str:
    low, high = result["wer_details" if measure == "wer" else "cer_details"]["interval"]
    return f"{result[measure]:.1f}% ({low:.1f} to {high:.1f})"


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
