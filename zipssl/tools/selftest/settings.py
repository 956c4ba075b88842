"""The flags of `zipssl selftest`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zipssl.config import option
from zipssl.models.settings import FamilyName, ModelSize
from zipssl.tools.selftest.checks import PREFIXES

TIMEOUT_S, COMPILING_TIMEOUT_S = 120.0, 900.0


@dataclass(frozen=True)
class SelftestSettings:
    """Check on synthetic audio that this machine trains correctly, and how fast. A failure gives status 1."""

    device: Literal["auto", "cpu", "cuda"] = option("auto", "`auto` takes CUDA if there is a GPU")
    world_size: int | None = option(None, "ranks, one per GPU (default: 1, or torchrun's count)", at_least=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option("auto", "`auto` takes what training would")
    compile: bool | None = option(None, "train under torch.compile (default: 1 on a GPU, 0 on a CPU)")
    encoder: FamilyName = option("zipformer", "the family that is checked")
    optimizer: Literal["scaled-adam", "rubik"] = option("scaled-adam", "the one that is checked")
    model: ModelSize | None = option(None, "the size whose speed is measured (default: base on a GPU, tiny on a CPU)")
    num_workers: int | None = option(None, "loader processes per rank (default: as in training)", at_least=0)
    checks: tuple[str, ...] = option((), f"run only the checks whose names start with: {', '.join(PREFIXES)}")
    skip: tuple[str, ...] = option((), "leave out the checks whose names start with these")
    scratch_dir: Path | None = option(
        None, "where the temporary files go; on several hosts, a folder that all share (default: the system's)"
    )
    timeout: float | None = option(
        None, f"seconds for each check (default: {TIMEOUT_S:g}, or {COMPILING_TIMEOUT_S:g} if it compiles)", above=0
    )
