"""One folder with what a GPU machine without a network lacks: wheels, the peer, reference vectors and speech."""

import importlib.metadata
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from scripts.gpu_check.settings import BUNDLE, ROOT
from zipssl.command import Command
from zipssl.config import option
from zipssl.errors import UserError
from zipssl.messages import format_bytes, format_count, say

WHEELS, PEERS, SHARED = Path("wheels"), Path("peers"), Path("shared")
SPEECH, VECTORS = SHARED / "speech" / "librispeech", SHARED / "method" / "vectors"
_OFTEN_MISSING = (
    *("soundfile", "cffi", "pycparser", "soxr", "faiss-cpu"),
    *("kaldialign", "msgspec", "regex", "openpyxl", "et-xmlfile"),
)
_DEV_SHARE = 0.1


@dataclass(frozen=True)
class GatherSettings:
    """Gather what a GPU machine without a network needs into one folder. Copy it there with the checkout."""

    bundle: Path = option(BUNDLE, "the folder")
    python_version: str = option("3.12", "of that machine")
    architecture: str = option("x86_64", "of that machine")
    glibc_minor: int = option(28, "that machine has glibc 2.N or later", at_least=17)
    wheels: tuple[str, ...] = option(_OFTEN_MISSING, "what it lacks, dependencies included; torch must be there")
    speech: Path | None = option(None, "real speech, laid out as LibriSpeech, or train/ and dev/")
    max_mb: float = option(50.0, "the speech fills the folder up to this size", above=0)


class GatherResult(TypedDict):
    bundle: str
    bytes: int
    parts: dict[str, int]  # bytes of each


def gather(settings: GatherSettings) -> GatherResult:
    from scripts.benchmarks import peer

    folder = settings.bundle
    for part in (WHEELS, SPEECH, VECTORS):
        shutil.rmtree(folder / part, ignore_errors=True)
    tags = ["2014", *(f"_2_{minor}" for minor in range(17, settings.glibc_minor + 1))]
    target = [f"--platform=manylinux{tag}_{settings.architecture}" for tag in tags]
    target += ["--python-version", settings.python_version, "--only-binary=:all:"]
    _pip("download", *target, "--dest", folder / WHEELS, *settings.wheels)
    peer.install(folder / PEERS)
    if (ROOT.parent / VECTORS).is_dir():
        shutil.copytree(ROOT.parent / VECTORS, folder / VECTORS, copy_function=shutil.copyfile)
    if settings.speech:
        if (room_bytes := settings.max_mb * 1e6 - _size_bytes(folder)) <= 0:
            raise UserError(f"{format_bytes(_size_bytes(folder))} are taken before any speech", "Raise --max-mb")
        copy_some_speech(settings.speech, folder / SPEECH, room_bytes)
    sizes = {part.name: _size_bytes(folder / part) for part in (WHEELS, PEERS, VECTORS, SPEECH)}
    return {"bundle": str(folder), "bytes": _size_bytes(folder), "parts": sizes}


def describe(result: GatherResult) -> str:
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in result["parts"].items())
    return f"Wrote {format_bytes(result['bytes'])} to {result['bundle']}: {parts}."


def copy_some_speech(source: Path, target: Path, room_bytes: float) -> Path:
    """Whole chapters, the smallest first, which gives the most speakers."""
    splits = {"train": 1 - _DEV_SHARE, "dev": _DEV_SHARE} if (source / "dev").is_dir() else {"": 1.0}
    for split, share in splits.items():
        chapters = sorted({(_size_bytes(path.parent), path.parent) for path in (source / split).rglob("*.trans.txt")})
        if not chapters:
            raise UserError(f"{source / split} has no *.trans.txt", "Give --speech a folder laid out as LibriSpeech")
        taken_bytes = 0
        for size_bytes, chapter in chapters:
            if taken_bytes and taken_bytes + size_bytes > share * room_bytes:
                break
            taken_bytes += size_bytes
            (place := target / chapter.relative_to(source)).mkdir(parents=True, exist_ok=True)
            for path in filter(Path.is_file, chapter.iterdir()):
                shutil.copyfile(path, place / path.name)
    return target


def variables(folder: Path) -> dict[str, str]:
    """Environment variables that point the benchmark and the tests at the bundle."""
    return {"ZIPSSL_PEERS": str(folder / PEERS), "ZIPSSL_SHARED": str(folder / SHARED)}


def install_missing(folder: Path, work_dir: Path) -> Path:
    """Install the wheels that this Python lacks into a folder of their own, and return it."""
    site = work_dir / f"site-{sys.implementation.cache_tag}"
    places = [*sys.path, str(site)]
    missing = [
        wheel
        for wheel in sorted((folder / WHEELS).glob("*.whl"))
        if not any(True for _ in importlib.metadata.distributions(name=wheel.name.split("-")[0], path=places))
    ]
    if missing:
        say(f"Installing {format_count(len(missing), 'wheel')} into {site}")
        _pip("install", "--no-index", "--no-compile", "--upgrade", "--target", site, *missing)
    return site


def _pip(verb: str, *words: object) -> None:
    command = [sys.executable, "-m", "pip", verb, "--quiet", "--no-deps", "--disable-pip-version-check"]
    done = subprocess.run([*command, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"pip {verb} failed:\n{done.stderr}", "Check the flags of `scripts/gpu-check gather`")


def _size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


COMMAND = Command(GatherSettings, gather, describe)
