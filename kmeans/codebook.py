"""The fit step, and the codebook that it makes: cluster centres, with the recipe that they came from."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kmeans.arrays import load_arrays, save_arrays
from kmeans.cepstra import Frames
from kmeans.clustering import fit_centres, nearest_centres
from kmeans.projection import fit_projection, project
from kmeans.recipe import Fitting
from kmeans.sample import Sample
from zipssl.data.labels.header import CODEBOOK_NAME
from zipssl.errors import UserError


@dataclass(frozen=True)
class Codebook:
    fitting: Fitting
    rate_hz: int
    centres: Frames
    projection: Frames | None  # into the space of the centres

    @classmethod
    def fit(cls, sample: Sample, fitting: Fitting) -> "Codebook":
        frames = sample.frames
        if len(frames) < fitting.num_clusters:
            raise UserError(
                f"there are only {len(frames)} frames to fit {fitting.num_clusters} clusters to",
                "Lower --num-clusters or add audio, or raise --max-frames or --memory-budget-mb if you lowered them",
            )
        projection = None
        if sample.sampling.source.features == "cepstra":
            projection = fit_projection(frames, fitting.backend, fitting.seed)
            frames = project(frames, projection)
        centres = fit_centres(frames, fitting.num_clusters, fitting.backend, fitting.seed)
        return cls(fitting, sample.rate_hz, centres, projection)

    def assign(self, frames: Frames) -> NDArray[np.intp]:
        return nearest_centres(frames if self.projection is None else project(frames, self.projection), self.centres)

    @cached_property
    def hash(self) -> str:
        """Of all that decides a frame's label."""
        source = replace(self.fitting.sampling.source, teacher=None)
        digest = hashlib.sha256(json.dumps([asdict(source), self.rate_hz]).encode())
        for array in self._arrays().values():
            digest.update(array.astype("<f4").tobytes())
        return digest.hexdigest()[:16]

    def save(self, folder: Path) -> None:
        save_arrays(folder / CODEBOOK_NAME, {"fitting": asdict(self.fitting), "rate_hz": self.rate_hz}, self._arrays())

    @classmethod
    def load(cls, folder: Path) -> "Codebook | None":
        def build(header: dict[str, Any], arrays: Any) -> "Codebook":
            fitting = Fitting.from_dict(header["fitting"])
            return cls(fitting, header["rate_hz"], arrays["centres"], arrays.get("projection"))

        return load_arrays(folder / CODEBOOK_NAME, build)

    def _arrays(self) -> dict[str, Frames]:
        return {"centres": self.centres} | ({} if self.projection is None else {"projection": self.projection})
