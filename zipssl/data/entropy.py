"""The entropy of a table of counts, which is the loss of guessing from them."""

import numpy as np
from numpy.typing import NDArray


def entropy_nats(counts: NDArray[np.integer] | NDArray[np.floating]) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(shares @ np.log(1 / shares))
