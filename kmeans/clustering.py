"""k-means by faiss or scikit-learn, and the search for each point's nearest centre."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kmeans.cepstra import Frames

Backend = Literal["faiss", "sklearn"]

_BLOCK_SCORES = 1 << 18  # points x centres that are compared at once: they stay in the processor's cache
# (points per centre, passes). A small part places the centres cheaply, and then all points settle them.
_FAISS_STAGES = ((64, 10), (None, 10))


def fit_centres(points: Frames, num_clusters: int, backend: Backend, seed: int) -> Frames:
    if backend == "sklearn":
        from sklearn.cluster import KMeans

        return (
            KMeans(num_clusters, init="random", n_init=1, max_iter=25, random_state=seed).fit(points).cluster_centers_
        )
    import faiss

    centres = None
    for points_per_centre, passes in _FAISS_STAGES:
        # Left to itself, faiss would silently fit on 256 points per centre.
        limit = points_per_centre or -(-len(points) // num_clusters)
        options = {"min_points_per_centroid": 1, "max_points_per_centroid": limit}
        fitter = faiss.Kmeans(points.shape[1], num_clusters, niter=passes, seed=seed, **options)
        fitter.train(points, init_centroids=centres)
        centres = fitter.centroids
    return np.asarray(centres)


def nearest_centres(points: Frames, centres: Frames) -> NDArray[np.intp]:
    half_norms = np.einsum("ij,ij->i", centres, centres) / 2
    nearest = np.empty(len(points), dtype=np.intp)
    step = max(64, _BLOCK_SCORES // len(centres))
    for start in range(0, len(points), step):
        scores = points[start : start + step] @ centres.T
        scores -= half_norms
        scores.argmax(axis=1, out=nearest[start : start + step])
    return nearest
