"""The flags of scripts/gpu-check."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zipssl.config import option

ROOT = Path(__file__).resolve().parents[2]
BUNDLE = ROOT / ".gpu-check"
Part = Literal["warm-up", "selftest", "tests", "benchmark", "profile", "speech"]


@dataclass(frozen=True)
class GpuCheckSettings:
    """Run the self-test, the CUDA tests, the benchmark, a profile, and the three commands on real speech.

    A part that fails does not stop the rest. For a machine without a network, see `scripts/gpu-check gather --help`.
    """

    parts: tuple[Part, ...] = option(
        (),
        "some of warm-up (which compiles for the others), selftest, tests, benchmark, profile, speech",
        positional=True,
    )
    device: Literal["cuda", "cpu"] = option("cuda", "`cpu` rehearses every part at small sizes")
    speech: Path | None = option(
        None, "real speech, laid out as LibriSpeech, or train/ and dev/ (default: the bundle's)"
    )
    out: Path | None = option(None, "where the results go (default: $OUT, else WORK_DIR/results)")
    work_dir: Path = option(ROOT / "exp" / "gpu-check", "keeps the compiled code, for all parts, and their runs")
    bundle: Path = option(BUNDLE, "what `gather` wrote; it is used if it is there")
    world_size: int = option(1, "ranks of the self-test and of the runs on speech", at_least=1)
    compile: bool | None = option(None, "train under torch.compile (default: 1 on a GPU, 0 on a CPU)")
    rows: tuple[str, ...] = option(("encoder", "step", "optimizer"), "of the benchmark")
    part_seconds: float = option(480.0, "the limit of each part", above=0)

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"
