"""Muon: momentum whose matrices are orthogonalised. Its steps and its state are those of `torch.optim.Muon`."""

import math
from collections.abc import Sequence

import torch
from torch.nn import Parameter

from zipssl.optim.newton_schulz import orthogonalise

_STEPS = [(3.4445, -4.775, 2.0315)] * 5
_MOMENTUM, _EPSILON = 0.95, 1e-7
_ADAMW_RMS = 0.2  # Steps are scaled to AdamW's usual size, so that one rate serves both.


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Sequence[Parameter]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in group["params"]:
            state, is_tall = self.state[matrix], matrix.shape[0] > matrix.shape[1]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(matrix)
            x = matrix.grad.lerp(state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
            x = x if x.is_cpu else x.bfloat16()  # A CPU that must emulate bf16 would train 9 times slower.
            x = x.T if is_tall else x
            x = orthogonalise(x.div_(x.norm().clamp(min=_EPSILON)), _STEPS)
            matrix.add_(x.T if is_tall else x, alpha=-group["lr"] * (_ADAMW_RMS * math.sqrt(max(matrix.shape))))
