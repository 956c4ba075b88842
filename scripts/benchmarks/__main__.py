"""scripts/benchmark: time zipssl beside the authors' code, and print the ratios."""

import importlib
import os
import platform
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from zipssl.command import Command
from zipssl.config import option
from zipssl.errors import UserError
from zipssl.messages import say

# The least that each ratio or speed should reach, and the most that each count may.
TARGETS = {"encoder": 1.5, "step": 5.5, "step_waveform": 1.6, "optimizer": 4, "memory": 3, "tiny": 1.5}
TARGETS |= {"loader": 0.9, "kmeans": 10, "loader_core": 3000, "shar": 1.5, "remote": 0.8}
_DEVICE_LIMITS = {"kernels": 3500, "gb": 55, "syncs": 1, "recompiles": 0}
_DEVICE_ROWS = ("device", "device_zapformer")
LIMITS: dict[str, float] = {f"{row}_{name}": most for row in _DEVICE_ROWS for name, most in _DEVICE_LIMITS.items()}
LIMITS |= {"rubik": 0.15, "rubik_zapformer": 0.15, "stream_rtf": 0.15, "indexing_time": 12, "indexing_memory": 1.2}
# By device and precision, where they differ. In fp32 the waveform convolutions leave less to gain.
_OTHER_TARGETS: dict[str, dict[str, float]] = {"cuda": {"encoder": 3}, "fp32": {"step_waveform": 1.2}}
# The functions of model.py, and the modules that have a `measure`.
MODEL_ROWS = ("encoder", "step", "optimizer", "tiny", "zapformer", "rubik", "lengths", "compiled", "plain", "profile")
MODULE_ROWS = (
    *("loader", "guards", "kmeans", "kmeans_memory", "transducer", *_DEVICE_ROWS, "stream", "stream_hour"),
    *("shar", "remote", "indexing"),
)
DEFAULT_ROWS = "encoder,step,optimizer,tiny,zapformer,rubik,loader,guards,kmeans,transducer,lengths"
_MEASURED_WITH = {"step_waveform": "step", "memory": "step", "loader_core": "device", "rubik_zapformer": "rubik"}
_MEASURED_WITH |= {"stream_rtf": "stream"}
_MEASURED_WITH |= {f"{row}_{name}": row for row in _DEVICE_ROWS for name in _DEVICE_LIMITS}


@dataclass(frozen=True)
class BenchmarkSettings:
    """Time zipssl beside the authors' encoder and optimiser, which this installs apart from the project."""

    rows: str = option(DEFAULT_ROWS, f"what to measure: all, or some of {', '.join(MODEL_ROWS + MODULE_ROWS)}")
    corpus: Path | None = option(
        None, "the speech of kmeans, loader_core, shar and remote (default: the synthetic demo corpus)"
    )
    device: Literal["cpu", "cuda"] = option("cpu", "where the model's rows run")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = option("auto", "of both sides; `auto` is what training takes")
    threads: int = option(1, "of each side", at_least=1)
    turns: int = option(5, "timed turns of each side, after a warm-up", at_least=1)
    batch_size: int | None = option(None, "utterances of 12 s; by default 4 on a CPU and 24 on a GPU", at_least=1)
    clock: float = option(4000.0, "the regularisers' clock, in units of 600 s of audio", at_least=0)


def choose_rows(text: str) -> list[str]:
    known = MODEL_ROWS + MODULE_ROWS
    names = known if text == "all" else [_MEASURED_WITH.get(name, name) for name in text.replace(" ", "").split(",")]
    for name in names:
        if name not in known:
            raise UserError(f"there is no row {name!r}", f"Give --rows all, or some of {','.join(known)}")
    return list(dict.fromkeys(names))


def run(settings: BenchmarkSettings) -> dict[str, object]:
    rows = choose_rows(settings.rows)
    os.environ["OMP_NUM_THREADS"] = str(settings.threads)
    import torch

    from scripts.benchmarks import model
    from scripts.benchmarks.workloads import Case
    from zipssl.train.hardware import best_precision

    on_gpu = settings.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise UserError("torch finds no GPU", "Give --device cpu, or install a CUDA build of torch into .venv")
    batch_size = settings.batch_size or (24 if on_gpu else 4)
    precision = best_precision(settings.device) if settings.precision == "auto" else settings.precision
    case = Case(settings.device, precision, settings.threads, settings.clock, batch_size)
    samples: dict[str, list[float]] = {}
    for row in rows:
        say(f"== {row}")
        if row in MODEL_ROWS:
            samples |= getattr(model, row)(case, settings.turns)
        else:
            speech = {"source": settings.corpus}
            arguments: dict[str, Mapping[str, object]] = {
                **dict.fromkeys(["kmeans", "shar", "remote"], speech),
                "device": {**speech, "clock": settings.clock},
                "device_zapformer": {"clock": settings.clock},
            }
            samples |= importlib.import_module(f"scripts.benchmarks.{row}").measure(**arguments.get(row, {}))
    hardware = torch.cuda.get_device_name() if on_gpu else _processor()
    return summarise(samples) | {"setup": vars(case) | {"hardware": hardware, "torch": str(torch.__version__)}}


def summarise(samples: dict[str, list[float]]) -> dict[str, object]:
    """Each key's median, and under `spread` its lowest and highest sample."""
    medians: dict[str, object] = {key: statistics.median(values) for key, values in samples.items()}
    return medians | {"spread": {key: [min(values), max(values)] for key, values in samples.items()}}


def describe(result: dict[str, object]) -> str:
    medians, spread = cast(dict[str, float], result), cast(dict[str, list[float]], result["spread"])
    setup = cast(dict[str, object], result["setup"])
    targets = dict(TARGETS)
    for name in ("device", "precision"):
        targets |= _OTHER_TARGETS.get(str(setup.get(name)), {})
    keys = sorted(spread, key=lambda key: key not in targets | LIMITS)
    width = max(map(len, keys))
    lines = [f"{'':{width}} {'median':>9} {'lowest':>9} {'highest':>9}  target"]
    for key in keys:
        figures = " ".join(f"{value:9.4g}" for value in (medians[key], *spread[key]))
        verdict = ""
        if key in targets:
            verdict = f"  {targets[key]:g}: {'met' if medians[key] >= targets[key] else 'missed'}"
        elif key in LIMITS:
            verdict = f"  at most {LIMITS[key]:g}: {'met' if medians[key] <= LIMITS[key] else 'missed'}"
        lines.append(f"{key:{width}} {figures}{verdict}")
    return "\n".join([*lines, "", ", ".join(f"{name} {value}" for name, value in setup.items())])


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())


COMMAND = Command(BenchmarkSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main(prog="scripts/benchmark")
