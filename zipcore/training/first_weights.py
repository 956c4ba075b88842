"""The start of a new run's model: `--init`'s weights, or else the corpus's input statistics."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from zipcore.errors import UserError
from zipcore.messages import say
from zipcore.pretrained import SavedEncoder, load_weights


def give_first_weights(
    model: Any, init: SavedEncoder | None, keep_heads: bool, sample_fbank: Callable[[], NDArray[np.float32]]
) -> None:
    if init is None:
        if len(frames := sample_fbank()):
            model.encoder.fit_input_statistics(torch.from_numpy(frames))
        return
    state = {f"encoder.{name}": tensor for name, tensor in init.state.items()} | (init.head_state if keep_heads else {})
    if bad := [name for name, tensor in state.items() if not tensor.isfinite().all()]:
        raise UserError(f"{init.path} holds NaN or infinity in {bad[0]}", "Give --init an earlier checkpoint")
    loaded, new = load_weights(model, state)
    say(f"from {init.path}: loaded {_summary(loaded, 2)}; new: {_summary(new, 3)}")


def _summary(names: list[str], depth: int) -> str:
    counts = Counter(".".join(name.split(".")[:depth]) for name in names)
    parts = ", ".join(name if count == 1 else f"{name}.* ({count})" for name, count in counts.items())
    return f"{len(names)} tensors: {parts}" if names else "none"
