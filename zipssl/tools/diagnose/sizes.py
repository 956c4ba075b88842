"""The expected size (RMS) of each tensor.

Sizes differ a hundredfold by design, and drift in training. So a tensor is expected to have grown from its initial size
as much as its peers, the same tensor in the other layers, have from theirs.
"""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from zipssl.tools.diagnose.loading import InspectedModel
from zipssl.tools.diagnose.stats import TensorStats

_MIN_PEERS = 3
_MAX_HEALTHY_GROWTH = 20  # a tensor that has grown more is not counted among the peers
_HARMLESS_OFFSET = 0.1  # an offset of this size does no harm, however small its peers are
_MAX_MILD_SCORE, _MILD_POWER = 10.0, 0.7
_MIN_RMS = 1e-12


@dataclass(frozen=True)
class TensorSize:
    rms: float
    expected_rms: float  # NaN if the initial size is unknown
    is_offset: bool  # such as a bias: 0 is a healthy value, so it cannot be too small

    @property
    def factor(self) -> float:
        """The size over the expected one."""
        if self.is_offset:
            return max(1.0, self.rms / max(self.expected_rms, _HARMLESS_OFFSET))
        return self.rms / self.expected_rms

    @property
    def oddness(self) -> float:
        """A score for ranking, from 1 up. That of a tensor that is too small, or large but harmless, is capped."""
        ratio = max(self.rms, _MIN_RMS) / self.expected_rms
        mild = (ratio if self.is_offset else 1 / ratio) ** _MILD_POWER
        return max(1.0, self.factor, _MAX_MILD_SCORE * mild / (mild + _MAX_MILD_SCORE - 1))


def expected_sizes(inspected: InspectedModel) -> dict[str, TensorSize]:
    learnt = dict(inspected.model.named_parameters())
    rms = {name: TensorStats.of(tensor.nan_to_num(0, 0, 0)).rms for name, tensor in inspected.weights.items()}
    initial = {name: max(TensorStats.of(tensor).rms, _MIN_RMS) for name, tensor in inspected.initial_weights.items()}
    growths: dict[str, dict[str, float]] = defaultdict(dict)
    for name, tensor in inspected.weights.items():
        if name in learnt and 0 < rms[name] < _MAX_HEALTHY_GROWTH * max(initial[name], _natural_rms(tensor)):
            growths[_peer_group(name)][name] = rms[name] / initial[name]
    matrices = [growth for group in growths.values() for name, growth in group.items() if learnt[name].ndim > 1]
    # A matrix without peers, as in a head, may be new or as old as the encoder, so it gets half the usual growth.
    lone_growth = math.sqrt(statistics.median_low(matrices or [1.0]))

    sizes = {name: TensorSize(rms[name], math.nan, False) for name in rms}
    for name in rms.keys() & initial.keys():
        peers = [growth for peer, growth in growths[_peer_group(name)].items() if peer != name]
        starts_at_zero = initial[name] == _MIN_RMS
        if len(peers) >= _MIN_PEERS or (peers and starts_at_zero):
            expected = initial[name] * statistics.median_low(peers)
        elif starts_at_zero:
            expected = _HARMLESS_OFFSET
        else:
            expected = initial[name] * (lone_growth if inspected.weights[name].ndim > 1 else 1)
        sizes[name] = TensorSize(rms[name], expected, name.rpartition(".")[2] in inspected.model.encoder.offset_names)
    return sizes


def _peer_group(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _natural_rms(tensor: Tensor) -> float:
    """The size at which a matrix's output is about as large as its input."""
    return float(tensor[0].numel() ** -0.5) if tensor.ndim > 1 else _HARMLESS_OFFSET
