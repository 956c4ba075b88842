"""k-means, by faiss or scikit-learn, and the LDA projection that is applied to cepstra before it."""

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray

from kmeans.config import Backend
from kmeans.features import Frames

_BLOCK_SCORES = 1 << 18  # points x centres that are compared at once: they stay in the processor's cache
_ROUGH_POINTS_PER_CENTRE = 64
_PASSES = 10
_MAX_PASSES = 40
_POINTS_SEEN_PER_CENTRE = 4000  # over all passes, so a small sample gets more of them
_LDA_WIDTH = 40
_LDA_ROUNDS = 2
_LDA_CLASSES = 200
_LDA_MAX_FRAMES = 50_000
_LDA_SHRINKAGE = 0.3  # towards equal variances; with less, the projection amplifies directions that hold only noise
_TINY = 1e-12


def fit_centres(points: Frames, num_clusters: int, backend: Backend, seed: int) -> Frames:
    if backend == "sklearn":
        from sklearn.cluster import KMeans

        return KMeans(num_clusters, n_init=1, max_iter=_MAX_PASSES, random_state=seed).fit(points).cluster_centers_
    import faiss

    def refine(centres: Frames | None, points_per_centre: int, passes: int) -> Frames:
        # By default faiss subsamples to 256 points per centre, and starts from random centres.
        options = {"min_points_per_centroid": 1, "max_points_per_centroid": points_per_centre}
        options["init_method"] = faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS
        fitter = faiss.Kmeans(points.shape[1], num_clusters, niter=passes, seed=seed, **options)
        fitter.train(points, init_centroids=centres)
        return np.asarray(fitter.centroids)

    # First a cheap fit on a subsample, then passes over all the points.
    all_per_centre = -(-len(points) // num_clusters)
    passes = min(max(_POINTS_SEEN_PER_CENTRE // all_per_centre, _PASSES), _MAX_PASSES)
    return refine(refine(None, _ROUGH_POINTS_PER_CENTRE, _PASSES), all_per_centre, passes)


def nearest_centres(points: Frames, centres: Frames) -> NDArray[np.intp]:
    half_norms = np.einsum("ij,ij->i", centres, centres) / 2
    nearest = np.empty(len(points), dtype=np.intp)
    step = max(64, _BLOCK_SCORES // len(centres))
    for start in range(0, len(points), step):
        scores = points[start : start + step] @ centres.T
        scores -= half_norms
        scores.argmax(axis=1, out=nearest[start : start + step])
    return nearest


def project(frames: Frames, projection: Frames) -> Frames:
    """Each projected point is scaled to the square root of its norm, so that loud frames take fewer clusters."""
    points = frames @ projection
    points /= (np.einsum("ij,ij->i", points, points)[:, None] + _TINY) ** 0.25
    return points


def fit_projection(frames: Frames, backend: Backend, seed: int) -> Frames:
    """k-means and LDA alternate: each round's clusters are LDA's classes. The frames must have zero mean."""
    frames = frames[:: max(2, -(-len(frames) // _LDA_MAX_FRAMES))]
    num_classes = min(_LDA_CLASSES, len(frames))
    projection = np.eye(frames.shape[1], dtype=np.float32)
    for _ in range(_LDA_ROUNDS):
        points = project(frames, projection)
        classes = nearest_centres(points, fit_centres(points, num_classes, backend, seed))
        projection = discriminants(frames, classes)
    return projection


def discriminants(frames: Frames, classes: NDArray[np.intp]) -> Frames:
    """The directions that best separate the classes, scaled to unit variance within a class."""
    count, width = frames.shape
    membership = scipy.sparse.csr_array((np.ones(count, dtype=np.float32), (classes, np.arange(count))))
    sums = (membership @ frames).astype(np.float64)
    between = (sums.T / np.bincount(classes).clip(min=1)) @ sums / count
    total = (frames.T @ frames).astype(np.float64) / count
    within = total - between
    # The floor is for a sample so small or so regular that its classes have no spread.
    ridge = _LDA_SHRINKAGE * max(np.trace(within), 1e-3 * np.trace(total), _TINY) / width
    _, directions = scipy.linalg.eigh(between, within + ridge * np.eye(width))
    return np.ascontiguousarray(directions[:, ::-1][:, :_LDA_WIDTH], dtype=np.float32)
