"""Real updates of pretraining, with the loader, on synthetic audio: first timed, and then under torch.profiler."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.command import Command
from zipssl.config import option
from zipssl.data.loader import PendingBatches
from zipssl.data.sampler import PlannedUpdate
from zipssl.errors import UserError
from zipssl.messages import say
from zipssl.processes import tune_for_training
from zipssl.tools.selftest.context import CheckContext
from zipssl.tools.selftest.results import CheckFailed
from zipssl.tools.selftest.runs import new_run, open_trainer, train
from zipssl.tools.selftest.settings import SelftestSettings
from zipssl.tools.selftest.speed import timing_flags
from zipssl.train.distributed import RankGroup
from zipssl.train.loop import Trainer

TARGET_AUDIO_S_PER_S = 10_000  # of `base` on an H100
_UPDATES = {"cuda": (10, 50, 3), "cpu": (2, 4, 2)}  # to warm up, timed, and profiled
_ROWS = 40
_WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize")


@dataclass(frozen=True)
class ProfileSettings:
    """Profile pretraining: `base` on a GPU, and `tiny` on a CPU."""

    device: Literal["cuda", "cpu"] = option("cuda", "on a CPU, operators stand in for kernels")
    compile: bool | None = option(None, "train under torch.compile (default: 1 on a GPU, 0 on a CPU)")
    out: Path = option(Path(), "where profile.txt and trace.json.gz go")
    warm_up: bool = option(False, "only train briefly, which fills the compiler's cache")


def run(settings: ProfileSettings) -> dict[str, object]:
    tune_for_training()
    with tempfile.TemporaryDirectory() as folder:
        flags = SelftestSettings(device=settings.device, compile=settings.compile)
        context = CheckContext(flags, RankGroup(), Path(folder), None)
        try:
            return _warm_up(context) if settings.warm_up else _profile(context, settings.out)
        except CheckFailed as failure:
            raise UserError(str(failure), "See `zipssl selftest`") from None


def _warm_up(context: CheckContext) -> dict[str, object]:
    with open_trainer(context, new_run(context, "pretrain", "run", timing_flags(context, 3), "long")) as trainer:
        return dict(train(context, trainer))


def _profile(context: CheckContext, out: Path) -> dict[str, object]:
    on_gpu = context.device_type == "cuda"
    num_warming, num_timed, num_profiled = _UPDATES[context.device_type]
    last_timed, last = num_warming + num_timed, num_warming + num_timed + num_profiled
    profiler = torch.profiler.profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu])
    marks = {}

    class ProfiledTrainer(Trainer):
        def update(self, update: PlannedUpdate, pending: PendingBatches) -> dict[str, float]:
            number = update.after.update
            if number == last:
                self._stop.set()
            totals = super().update(update, pending)
            if number in (num_warming, last_timed, last):
                context.synchronize()
                marks[number] = time.perf_counter(), update.after.samples / SAMPLE_RATE
            if number == last_timed:
                profiler.start()
            elif number == last:
                profiler.stop()
            return totals

    run = new_run(context, "pretrain", "run", timing_flags(context, 2 * last), "long")
    with open_trainer(context, run, ProfiledTrainer) as trainer:
        result = train(context, trainer)
    elapsed_s, audio_s = (end - start for start, end in zip(marks[num_warming], marks[last_timed], strict=True))
    return {
        "path": result["path"],
        "audio_s_per_s": audio_s / elapsed_s,
        "target_audio_s_per_s": TARGET_AUDIO_S_PER_S,
        "update_audio_s": audio_s / num_timed,
        "update_ms": 1000 * elapsed_s / num_timed,
        **_report(profiler, num_profiled, on_gpu, out),
        **({"peak_memory_gb": torch.cuda.max_memory_reserved() / 1e9} if on_gpu else {}),
    }


def _report(profiler: torch.profiler.profile, num_updates: int, on_gpu: bool, out: Path) -> dict[str, float]:
    """Writes the tables and the trace, and returns the figures of one update. The profiler slows the host."""
    out.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(out / "trace.json.gz"))
    averages = profiler.key_averages()
    on_host = [each for each in averages if each.device_type == DeviceType.CPU]
    if on_gpu:  # An annotation on the device spans kernels that are listed too.
        on_device = [each for each in averages if each.device_type == DeviceType.CUDA and not each.is_user_annotation]
        kernels = [(each.self_device_time_total, each.count, each.key) for each in on_device]
    else:
        kernels = [(each.self_cpu_time_total, each.count, each.key) for each in on_host if "::" in each.key]
    working = [(each.self_cpu_time_total, each.count, each.key) for each in on_host if each.key not in _WAITS]
    tables = [_table("kernels", kernels, num_updates), _table("work of the host", working, num_updates)]
    (out / "profile.txt").write_text("\n\n".join(tables) + "\n")
    say("\n".join(tables[0].splitlines()[:16]))
    return {
        "kernels": sum(count for _, count, _ in kernels) / num_updates,
        "device_ms": sum(time_us for time_us, _, _ in kernels) / 1000 / num_updates,
        "host_ms": sum(time_us for time_us, _, _ in working) / 1000 / num_updates,
        "waits": sum(each.count for each in on_host if each.key in _WAITS) / num_updates,
    }


def _table(title: str, rows: list[tuple[float, int, str]], num_updates: int) -> str:
    total_us = sum(time_us for time_us, _, _ in rows)
    lines = [
        f"{time_us / 1000 / num_updates:9.2f} {time_us / total_us:6.1%} {count / num_updates:7.0f}  {name[:120]}"
        for time_us, count, name in sorted(rows, reverse=True)[:_ROWS]
    ]
    return "\n".join([f"{'ms':>9} {'share':>6} {'calls':>7}  {title}, per update", *lines])


COMMAND = Command(ProfileSettings, run, lambda result: "\n".join(f"{name}: {value}" for name, value in result.items()))

if __name__ == "__main__":
    COMMAND.main()
