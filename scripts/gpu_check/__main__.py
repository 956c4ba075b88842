"""scripts/gpu-check: run the parts in turn, and sum them up."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import TypedDict, get_args

from scripts.gpu_check import bundle
from scripts.gpu_check.parts import PARTS
from scripts.gpu_check.settings import ROOT, GpuCheckSettings, Part
from scripts.gpu_check.steps import PartFailed, PartRecord, PartSkipped, Steps
from zipssl.command import Command
from zipssl.errors import UserError
from zipssl.files import write_json
from zipssl.messages import copying_messages_to, format_duration, say


class GpuCheckResult(TypedDict):
    ok: bool
    out: str
    parts: dict[str, PartRecord]


def run(settings: GpuCheckSettings) -> GpuCheckResult:
    if settings.speech and not settings.speech.is_dir():
        raise UserError(f"there is no folder {settings.speech}", "Give --speech a folder laid out as LibriSpeech")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part is ended too
    work_dir = settings.work_dir.resolve()
    out = Path(settings.out or os.environ.get("OUT") or work_dir / "results").resolve()
    for folder in (out, work_dir):
        folder.mkdir(parents=True, exist_ok=True)
    summary_path = out / "summary.json"
    summary = json.loads(summary_path.read_text()) if summary_path.exists() else {}  # keeps the parts of earlier calls
    names = settings.parts or get_args(Part)
    with copying_messages_to(out / "log.txt"):
        environment = _environment(settings.bundle.resolve(), work_dir)
        for name in names:
            say(f"\n==== {name}")
            entry = summary[name] = PartRecord(status="unfinished", device=settings.device, results={})
            steps = Steps(
                environment, work_dir, out, settings.part_seconds, entry, lambda: write_json(summary_path, summary)
            )
            _run_part(name, settings, steps)
    parts: dict[str, PartRecord] = {name: summary[name] for name in names}
    return {"ok": all(part["status"] != "failed" for part in parts.values()), "out": str(out), "parts": parts}


def _environment(bundle_dir: Path, work_dir: Path) -> dict[str, str]:
    environment = {"TORCHINDUCTOR_CACHE_DIR": str(work_dir / "compiled"), **os.environ, "PYTHONUNBUFFERED": "1"}
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    if bundle_dir.is_dir():
        environment |= bundle.variables(bundle_dir)
        paths.append(str(bundle.install_missing(bundle_dir, work_dir)))
    return environment | {"PYTHONPATH": os.pathsep.join(paths)}


def _run_part(name: str, settings: GpuCheckSettings, steps: Steps) -> None:
    steps.save()
    try:
        steps.finish("passed", PARTS[name](settings, steps))
    except PartSkipped as reason:
        steps.finish("skipped", str(reason))
    except (PartFailed, UserError, OSError) as failure:
        steps.finish("failed", str(failure))


def describe(result: GpuCheckResult) -> str:
    lines = [
        f"{name:<10} {part['status']:<8} {format_duration(part['seconds']):>8}  {part['summary']}"
        for name, part in result["parts"].items()
    ]
    return "\n".join(["", *lines, f"The figures and the log are in {result['out']}."])


COMMAND = Command(GpuCheckSettings, run, describe, has_failed=lambda result: not result["ok"])

if __name__ == "__main__":
    if sys.argv[1:2] == ["gather"]:
        bundle.COMMAND.main(sys.argv[2:], "scripts/gpu-check gather")
    else:
        COMMAND.main(prog="scripts/gpu-check")
