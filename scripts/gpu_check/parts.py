"""The parts. Each returns its line of the summary."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

from scripts.gpu_check.bundle import SPEECH, copy_some_speech
from scripts.gpu_check.settings import ROOT, GpuCheckSettings
from scripts.gpu_check.steps import CommandResult, PartFailed, PartSkipped, Steps

_TARGET_OVER_PEER = 3.0  # of the encoder, on a GPU
_TAKES_DEVICE = re.compile(r"def \w+\([^)]*\bdevice\b|mark\.cuda")
_REHEARSAL_SPEECH_BYTES = 3_000_000
_SPEECH_FLAGS = {
    "cuda": {
        "kmeans": "--max-frames 200000",
        "pretrain": "--model base --batch-duration 600 --num-updates 400",
        "finetune": "--batch-duration 300 --num-updates 400",
    },
    "cpu": {
        "kmeans": "--max-frames 20000 --num-clusters 50",
        "pretrain": "--model tiny --batch-duration 20 --num-updates 30",
        "finetune": "--batch-duration 20 --num-updates 30",
    },
}


def warm_up(settings: GpuCheckSettings, steps: Steps) -> str:
    """Compiling keeps about one core busy, so each variant of the layer gets a process."""
    commands = {"model": ["scripts.gpu_check.profile", "--warm-up", *_hardware_flags(settings)]}
    for name in ("pretrain", "resume-pretrain", "out-of-memory"):
        commands[name] = ["zipssl", "selftest", "--checks", name, *_hardware_flags(settings)]
    return f"ready on the {steps.run_together(commands)['model'].get('path')} path"


def selftest(settings: GpuCheckSettings, steps: Steps) -> str:
    words = ["zipssl", "selftest", "--world-size", settings.world_size, *_hardware_flags(settings)]
    checks = {check["name"]: check for check in steps.run("selftest", words)["checks"]}
    counts, speed = Counter(check["status"] for check in checks.values()), checks["speed"]["figures"]
    return (
        f"{counts['passed']} passed, {counts['skipped']} skipped; "
        f"audio s/s: model {speed['model_audio_s_per_s']:,.0f}, loader {speed['loader_audio_s_per_s']:,.0f}"
    )


def tests(settings: GpuCheckSettings, steps: Steps) -> str:
    # The other files import libraries that a GPU machine need not have.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if _TAKES_DEVICE.search(path.read_text("utf-8"))]
    choice = ["-m", "cuda", "--numprocesses", 4] if settings.on_gpu else ["-m", "not cuda", "-k", "cpu"]
    report = steps.out / "tests.xml"
    words = ["pytest", *choice, "--quiet", "-rfEs", "--durations=10", "--continue-on-collection-errors"]
    words += [f"--junitxml={report}", f"--basetemp={steps.work_dir / 'pytest'}"]
    steps.run("pytest", [*words, *(path.relative_to(ROOT) for path in files)], as_json=False)
    suite = ElementTree.parse(report).getroot()[0].attrib
    total, skipped = int(suite["tests"]), int(suite["skipped"])
    if total == skipped:
        raise PartFailed("every test was skipped; does torch find a GPU?")
    return f"{total - skipped} passed, {skipped} skipped"


def benchmark(settings: GpuCheckSettings, steps: Steps) -> str:
    sizes = [] if settings.on_gpu else ["--precision", "fp32", "--batch-size", 1, "--turns", 1]
    lines, faults = [], []
    for row in settings.rows:  # one by one, so that the time limit costs only the last ones
        try:
            result = steps.run(row, ["scripts.benchmarks", "--device", settings.device, "--rows", row, *sizes])
        except PartFailed as failure:
            faults.append(str(failure))
            continue
        if row in result:
            verdict = _verdict(result[row], _TARGET_OVER_PEER) if row == "encoder" and settings.on_gpu else ""
            lines.append(f"{row} {result[row]:.2f}{verdict}")
    if faults:
        raise PartFailed("; ".join([*faults, *lines]))
    return f"over the peer: {', '.join(lines)}"


def profile(settings: GpuCheckSettings, steps: Steps) -> str:
    found = steps.run("profile", ["scripts.gpu_check.profile", "--out", steps.out, *_hardware_flags(settings)])
    verdict = _verdict(found["audio_s_per_s"], found["target_audio_s_per_s"]) if settings.on_gpu else ""
    return (
        f"{found['audio_s_per_s']:,.0f} audio s/s{verdict}; an update: {found['kernels']:,.0f} kernels, "
        f"{found['device_ms']:.0f} ms on the device, {found['host_ms']:.0f} ms on the host"
    )


def speech(settings: GpuCheckSettings, steps: Steps) -> str:
    source, folder = (settings.speech or settings.bundle / SPEECH).resolve(), steps.work_dir / "speech"
    if not source.is_dir():
        raise PartSkipped("there is no speech; give --speech")
    shutil.rmtree(folder, ignore_errors=True)
    if not settings.on_gpu:
        source = copy_some_speech(source, folder / "audio", _REHEARSAL_SPEECH_BYTES)
    flags = {name: text.split() for name, text in _SPEECH_FLAGS[settings.device].items()}
    manifests = ["--manifest-dir", folder / "manifests"]
    splits = [source / "train", "--dev", source / "dev"] if (source / "dev").is_dir() else [source]
    steps.run("prepare", ["manifests.prepare", *splits, *manifests])
    steps.run("kmeans", ["ssl.kmeans", *manifests, "--device", settings.device, *flags["kmeans"]])

    def train(stage: str, module: str, *words: object) -> CommandResult:
        common = [*manifests, "--exp-dir", folder / stage, "--world-size", settings.world_size]
        common += ["--save-every-n", 1000, "--valid-interval", 1000, *_hardware_flags(settings)]
        result = steps.run(stage, [module, *common, *flags[stage], *words])
        _check_run(stage, folder / stage)
        return result

    pretrained = train("pretrain", "ssl.pretrain")
    tuned = train("finetune", "finetune.train", "--init", pretrained["checkpoint"])
    decoded = steps.run("decode", ["finetune.decode", *manifests, "--checkpoint", tuned["checkpoint"]])
    return (
        f"pretraining: validation loss {pretrained['valid_loss']:.2f}, {pretrained['audio_s_per_s']:,.0f} audio s/s; "
        f"fine-tuning: {tuned['valid_loss']:.2f}, {tuned['audio_s_per_s']:,.0f} audio s/s; CER {decoded['cer']:.1f}%"
    )


def _check_run(stage: str, folder: Path) -> None:
    for event in _read_lines(folder / "events.jsonl"):
        if event["kind"] == "fallback":
            raise PartFailed(f"{stage}: {event['text']}")
    losses = [line["loss"] for line in _read_lines(folder / "metrics.jsonl") if line["loss"] is not None]
    if len(losses) < 2 or not losses[-1] < losses[0]:
        raise PartFailed(f"{stage}: the loss did not fall; see {folder}")


def _read_lines(path: Path) -> list[CommandResult]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def _hardware_flags(settings: GpuCheckSettings) -> list[str]:
    return ["--device", settings.device, *([] if settings.compile is None else [f"--compile={settings.compile}"])]


def _verdict(found: float, target: float) -> str:
    """A target is for an H100, so missing it fails nothing."""
    return f" (target {target:,g}: {'met' if found >= target else 'missed'})"


PARTS: dict[str, Callable[[GpuCheckSettings, Steps], str]] = {
    "warm-up": warm_up,
    "selftest": selftest,
    "tests": tests,
    "benchmark": benchmark,
    "profile": profile,
    "speech": speech,
}
