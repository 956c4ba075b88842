"""A space in which distance means a different sound, learnt without labels.

k-means and linear discriminant analysis take turns: the clusters of one space are the classes that choose the next.
"""

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray

from kmeans.cepstra import Frames
from kmeans.clustering import Backend, fit_centres, nearest_centres

_WIDTH = 40
_ROUNDS = 2
_NUM_CLASSES = 200
_MAX_FRAMES = 50_000
_SHRINKAGE = 0.3  # towards equal variances; with less, the projection amplifies directions that hold only noise
_TINY = 1e-12


def project(frames: Frames, projection: Frames) -> Frames:
    """Each point is then drawn to the square root of its length, so that loud frames claim fewer clusters."""
    points = frames @ projection
    points /= (np.einsum("ij,ij->i", points, points)[:, None] + _TINY) ** 0.25
    return points


def fit_projection(frames: Frames, backend: Backend, seed: int) -> Frames:
    """(width of the frames, width of the points), for frames whose mean is zero."""
    frames = frames[:: max(2, -(-len(frames) // _MAX_FRAMES))]
    num_classes = min(_NUM_CLASSES, len(frames))
    projection = np.eye(frames.shape[1], dtype=np.float32)
    for _ in range(_ROUNDS):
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
    ridge = _SHRINKAGE * max(np.trace(within), 1e-3 * np.trace(total), _TINY) / width
    _, directions = scipy.linalg.eigh(between, within + ridge * np.eye(width))
    return np.ascontiguousarray(directions[:, ::-1][:, :_WIDTH], dtype=np.float32)
