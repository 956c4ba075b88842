"""The benchmark's counts, on programs whose counts are known."""

import pytest
import torch

from scripts.benchmarks.counting.tally import Counting
from zipssl.compiling import compiled, varying


def on_device(*shape):
    return torch.empty(shape, device="meta")


def scaled_product(x, weight):
    return (x.sin() * 2 + x) @ weight


def test_eager_operators_count_one_by_one_and_views_do_not():
    x, weight = on_device(24, 16), on_device(12, 16)
    with Counting(lambda tensor: torch.zeros(tensor.shape)) as counting:
        scaled_product(x, weight.T)
    tally = counting.tally
    assert (tally.kernels.total(), tally.syncs, tally.products, tally.unaligned_products) == (4, 0, 1, 1)
    assert tally.bytes.total() == 4 * ((2 + 2 + 3 + 1) * 24 * 16 + 12 * 16 + 24 * 12)


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: torch.ones(3).to("meta"), 1),
        (lambda x: torch.ones(3).to("meta", non_blocking=True), 0),
    ],
)
def test_reads_and_blocking_copies_are_waits(action, waits):
    with Counting(lambda tensor: torch.zeros(tensor.shape)) as counting:
        action(on_device(3))
    assert counting.tally.syncs == waits


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it rests on this version's Inductor")
def test_fused_operators_count_once_at_each_calls_own_size():
    from scripts.benchmarks.counting.inductor import compiling_to_counts

    counting = Counting(lambda tensor: torch.zeros(tensor.shape))
    with compiling_to_counts(counting), counting:
        for rows in (24, 40):
            assert compiled(scaled_product)(varying(on_device(rows, 16), 0), on_device(16, 8)).shape == (rows, 8)
    tally = counting.tally
    assert (tally.kernels.total(), tally.compilations, tally.unaligned_products) == (4, 1, 0)
    assert tally.bytes.total() == 4 * sum(3 * rows * 16 + 16 * 8 + rows * 8 for rows in (24, 40))
