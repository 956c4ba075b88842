"""From the flags, or from what a codebook recorded, to the features that they mean."""

import re
from pathlib import Path

from kmeans.cepstra import CEPSTRA_WIDTH, MFCC_WIDTH, fairseq_mfcc, stacked_cepstra
from kmeans.extractor import Extractor
from kmeans.recipe import Source
from kmeans.settings import KmeansSettings
from zipssl.processes import set_cpu_kernel_cache

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def open_extractor(settings: KmeansSettings, recorded: Source | None = None) -> Extractor:
    """`recorded` stands in for the flags that were not given."""
    features, teacher, layer = settings.features, settings.teacher, settings.layer
    if recorded and not features:
        teacher = teacher or recorded.teacher
        layer = recorded.layer if layer is None else layer
    if teacher:
        return _open_teacher(teacher, layer, settings)
    if (features or (recorded and recorded.features)) == "mfcc":
        return Extractor(Source("mfcc"), 100, MFCC_WIDTH, lambda batch: [fairseq_mfcc(each) for each in batch])
    return Extractor(Source("cepstra"), 50, CEPSTRA_WIDTH, lambda batch: [stacked_cepstra(each) for each in batch])


def _open_teacher(teacher: str, layer: int | None, settings: KmeansSettings) -> Extractor:
    # Every worker keeps its own CPU kernels, one per shape. Cuts come in order of length, so only the latest recur.
    set_cpu_kernel_cache(256)

    # These import torch, which a first round does without.
    from kmeans.teacher import zipformer_extractor
    from kmeans.teacher_hub import hub_extractor

    path = Path(teacher).expanduser()
    if (path / "config.json").is_file() and (path / "preprocessor_config.json").is_file():
        return hub_extractor(str(path.resolve()), layer, settings)
    if _HUB_NAME.fullmatch(teacher) and not path.exists() and path.suffix not in (".pt", ".pth", ".ckpt"):
        return hub_extractor(teacher, layer, settings)
    return zipformer_extractor(path, layer, settings)
