"""A caller's array as the samples of one channel."""

import numpy as np
from torch import Tensor

from zipssl.errors import AudioError


def mono_samples(audio: np.ndarray | Tensor, sample_rate: int, channel_axis: int | None = None) -> np.ndarray:
    """Floats from floats or PCM integers. Any channels are averaged; by default they are on the shorter axis."""
    if isinstance(audio, Tensor):
        audio = (audio.float() if audio.is_floating_point() else audio).numpy(force=True)  # NumPy has no bf16.
    samples = np.asarray(audio)
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -float(np.iinfo(samples.dtype).min)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or sample_rate <= 0:
        raise AudioError(
            f"An array of {samples.dtype} with shape {samples.shape} at {sample_rate} Hz is not one recording.",
            "Give floats in [-1, 1], int16 or int32, with one axis for time and at most one for channels.",
        )
    if not np.isfinite(samples).all():
        raise AudioError("The array holds samples that are NaN or infinite.", "Give finite samples.")
    if samples.ndim == 2:
        axis = int(np.argmin(samples.shape)) if channel_axis is None else channel_axis
        samples = samples.mean(axis=axis) if samples.size else samples.ravel()
    return samples.astype(np.float32, copy=False)
