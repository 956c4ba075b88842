"""The fit step and its result: the cluster centres, with the settings that made them."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kmeans.clustering import fit_centres, fit_projection, nearest_centres, project
from kmeans.config import FitConfig
from kmeans.dump import FeatureSample
from kmeans.features import Frames
from zipssl.errors import UserError
from zipssl.messages import format_count


@dataclass(frozen=True)
class Codebook:
    """The fields are those of `codebook.npz`."""

    fitting: FitConfig
    rate_hz: int
    centres: Frames
    projection: Frames | None = None  # from the features into the space of the centres

    @classmethod
    def fit(cls, sample: FeatureSample, config: FitConfig) -> "Codebook":
        frames, projection = sample.frames, None
        if len(frames) < config.num_clusters:
            raise UserError(
                f"the sample has only {format_count(len(frames), 'frame')} to fit {config.num_clusters} clusters to",
                "Lower --num-clusters or add audio, or raise --max-frames or --memory-budget-mb if you lowered them",
            )
        if sample.sampling.source.features == "cepstra":
            projection = fit_projection(frames, config.backend, config.seed)
            frames = project(frames, projection)
        centres = fit_centres(frames, config.num_clusters, config.backend, config.seed)
        return cls(config, sample.rate_hz, centres, projection)

    def assign(self, frames: Frames) -> NDArray[np.intp]:
        return nearest_centres(frames if self.projection is None else project(frames, self.projection), self.centres)

    def hash(self) -> str:
        """Covers everything that decides a frame's label. Labels and checkpoints store it."""
        source = replace(self.fitting.sampling.source, teacher=None)
        digest = hashlib.sha256(json.dumps([asdict(source), self.rate_hz]).encode())
        for array in (self.centres, self.projection):
            if array is not None:
                digest.update(array.astype("<f4").tobytes())
        return digest.hexdigest()[:16]
