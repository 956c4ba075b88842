"""k-means by faiss or scikit-learn, and the search for each point's nearest centre."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kmeans.cepstra import Frames

Backend = Literal["faiss", "sklearn"]

_BLOCK_SCORES = 1 << 18  # points x centres that are compared at once: they stay in the processor's cache
_ROUGH_POINTS_PER_CENTRE = 64
_PASSES = 10
_MAX_PASSES = 40
_SETTLING_POINTS = 4000  # per centre, over all passes: a small sample is passed over more often


def fit_centres(points: Frames, num_clusters: int, backend: Backend, seed: int) -> Frames:
    if backend == "sklearn":
        from sklearn.cluster import KMeans

        return KMeans(num_clusters, n_init=1, max_iter=_MAX_PASSES, random_state=seed).fit(points).cluster_centers_
    import faiss

    def refine(centres: Frames | None, points_per_centre: int, passes: int) -> Frames:
        # Left to itself, faiss would silently fit on 256 points per centre, and start from random ones.
        options = {"min_points_per_centroid": 1, "max_points_per_centroid": points_per_centre}
        options["init_method"] = faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS
        fitter = faiss.Kmeans(points.shape[1], num_clusters, niter=passes, seed=seed, **options)
        fitter.train(points, init_centroids=centres)
        return np.asarray(fitter.centroids)

    # A small part places the centres cheaply, and then all points settle them.
    everything = -(-len(points) // num_clusters)
    passes = min(max(_SETTLING_POINTS // everything, _PASSES), _MAX_PASSES)
    return refine(refine(None, _ROUGH_POINTS_PER_CENTRE, _PASSES), everything, passes)


def nearest_centres(points: Frames, centres: Frames) -> NDArray[np.intp]:
    half_norms = np.einsum("ij,ij->i", centres, centres) / 2
    nearest = np.empty(len(points), dtype=np.intp)
    step = max(64, _BLOCK_SCORES // len(centres))
    for start in range(0, len(points), step):
        scores = points[start : start + step] @ centres.T
        scores -= half_norms
        scores.argmax(axis=1, out=nearest[start : start + step])
    return nearest
