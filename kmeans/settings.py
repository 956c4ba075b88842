"""The flags of `python -m ssl.kmeans`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kmeans.config import Backend, DumpConfig, FitConfig
from zipssl.config import option
from zipssl.data.mix_settings import MANIFEST_DIR_DEFAULT, MixSettings, label_dir_of
from zipssl.errors import UserError
from zipssl.paths import MANIFEST_DIR


@dataclass(frozen=True)
class KmeansSettings:
    """Make frame labels for pretraining: dump a sample of features, fit a codebook to it, and label train and dev."""

    manifest_dir: Path | None = option(None, f"the folder that manifests.prepare wrote {MANIFEST_DIR_DEFAULT}")
    label_dir: Path | None = option(None, "where the codebook and labels go (default: MANIFEST_DIR/labels)")
    num_clusters: int | None = option(
        None, f"label classes (default: {FitConfig.num_clusters})", at_least=2, at_most=2**16, aliases=["--n-clusters"]
    )
    alignments: Path | None = option(None, "a CTM file of phones by cut id, to report purity and PNMI against")
    step: Literal["all", "dump", "fit", "label"] = option(
        "all", "run one step alone; it takes the settings of the steps before it from their files"
    )
    overwrite: bool = option(False, "replace a codebook or labels that were made with other settings or cuts")
    mix: MixSettings = field(default_factory=MixSettings, kw_only=True)

    features: Literal["cepstra", "mfcc"] | None = option(
        None, "first-round features: normalised cepstra in context, or fairseq's MFCC (default: cepstra)", "features"
    )
    teacher: str | None = option(
        None, "cluster a layer of this checkpoint, or of this Hugging Face model (a name or a folder)", "features"
    )
    layer: int | None = option(
        None, "the teacher's layer, from 1 (default: the last; for Hugging Face, the middle)", "features", at_least=0
    )

    backend: Backend | None = option(
        None, f"the library that fits the codebook (default: {FitConfig.backend})", "fitting"
    )
    max_frames: int | None = option(
        None, f"frames to fit on, drawn from the whole corpus (default: {DumpConfig.max_frames})", "fitting", at_least=1
    )
    memory_budget_mb: int = option(2000, "memory for features; the sample shrinks to fit it", "fitting", at_least=32)
    seed: int | None = option(
        None, f"seeds the sample and the fit (default: {FitConfig.seed})", "fitting", at_least=0, at_most=2**31 - 1
    )

    num_workers: int | None = option(
        None, "processes that compute features on the CPU (default: one per core)", "hardware", at_least=0
    )
    device: Literal["auto", "cpu", "cuda"] = option("auto", "where a teacher runs", "hardware")
    precision: Literal["auto", "fp32", "bf16"] = option("auto", "the precision that a teacher runs in", "hardware")

    def __post_init__(self) -> None:
        if not self.manifest_dir and not self.mix.corpus:
            object.__setattr__(self, "manifest_dir", MANIFEST_DIR)
        if self.teacher and self.features:
            raise UserError("--features and --teacher both choose what is clustered", "Give only one of them")
        if self.layer is not None and not self.teacher and self.step in ("all", "dump"):
            raise UserError("--layer needs a model to take the layer from", "Give --teacher too")
        if self.alignments and self.step in ("dump", "fit"):
            raise UserError(f"--step {self.step} makes no labels to compare", "Give --alignments with --step label")

    @property
    def manifest_dirs(self) -> dict[str, Path]:
        return self.mix.manifest_dirs(self.manifest_dir)

    @property
    def label_dirs(self) -> dict[str, Path]:
        return {name: label_dir_of(name, folder, self.label_dir) for name, folder in self.manifest_dirs.items()}
