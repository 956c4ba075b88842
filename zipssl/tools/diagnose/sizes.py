"""How large each tensor ought to be.

Sizes differ a hundredfold by design, and drift in training. So a tensor is expected to have grown from its first size
as its peers have: the tensors in the same place in the other layers.
"""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from zipssl.tools.diagnose.measure import Moments
from zipssl.tools.diagnose.subject import Subject

_MIN_PEERS = 3
_MOST_HEALTHY_GROWTH = 20  # over the size that suits a tensor's shape; larger ones are nobody's peers
_SLIGHT_OFFSET = 0.1  # a bias or a logarithm of this size does no harm, whatever its peers hold
_MOST_SLIGHT_SCORE, _SLIGHT_WEIGHT = 10.0, 0.7
_LEAST_RMS = 1e-12


@dataclass(frozen=True)
class Size:
    rms: float
    peers_rms: float
    is_offset: bool  # its healthy values include 0, so that it cannot be too small

    @property
    def factor(self) -> float:
        """The size over the expected one."""
        if self.is_offset:
            return max(1.0, self.rms / max(self.peers_rms, _SLIGHT_OFFSET))
        return self.rms / self.peers_rms

    @property
    def oddness(self) -> float:
        """For ranking, from 1 up. What is too small, or large but harmless, counts for less than what is too large."""
        ratio = max(self.rms, _LEAST_RMS) / self.peers_rms
        slight = (ratio if self.is_offset else 1 / ratio) ** _SLIGHT_WEIGHT
        return max(1.0, self.factor, _MOST_SLIGHT_SCORE * slight / (slight + _MOST_SLIGHT_SCORE - 1))


def judge_sizes(subject: Subject) -> dict[str, Size]:
    learnt = dict(subject.model.named_parameters())
    rms = {name: Moments.of([tensor.nan_to_num(0, 0, 0)]).rms for name, tensor in subject.weights.items()}
    first = {name: max(Moments.of([subject.fresh[name]]).rms, _LEAST_RMS) for name in rms}
    growths: dict[str, dict[str, float]] = defaultdict(dict)
    for name, tensor in subject.weights.items():
        if name in learnt and 0 < rms[name] < _MOST_HEALTHY_GROWTH * max(first[name], _natural_rms(tensor)):
            growths[_role(name)][name] = rms[name] / first[name]
    matrices = [growth for role in growths.values() for name, growth in role.items() if learnt[name].ndim > 1]
    # A tensor without peers, as in a head, may be as old as the encoder or new: halfway serves both.
    lone_growth = math.sqrt(statistics.median_low(matrices or [1.0]))

    sizes = {}
    for name, tensor in subject.weights.items():
        peers = [growth for peer, growth in growths[_role(name)].items() if peer != name]
        starts_at_zero = first[name] == _LEAST_RMS
        if len(peers) >= _MIN_PEERS or (peers and starts_at_zero):
            expected = first[name] * statistics.median_low(peers)
        elif starts_at_zero:
            expected = _SLIGHT_OFFSET
        else:
            expected = first[name] * (lone_growth if tensor.ndim > 1 else 1)
        sizes[name] = Size(rms[name], expected, name.endswith((".bias", ".log_scale")))
    return sizes


def _role(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _natural_rms(tensor: Tensor) -> float:
    """A matrix of this size about keeps the size of its input."""
    return float(tensor[0].numel() ** -0.5) if tensor.ndim > 1 else _SLIGHT_OFFSET
