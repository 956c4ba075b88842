"""Properties of the order, the updates and the micro-batches, which need no model."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zipssl.data.masking import AugmentConfig, span_mask
from zipssl.data.microbatches import MicroBatcher
from zipssl.data.sampler import SampledItems, Sampler, SamplerState
from zipssl.optim.schedules import eden_factor
from zipssl.train.checkpointing import thinned

seeded = settings(max_examples=40, deadline=None, derandomize=True)
durations = st.lists(st.floats(0.1, 40), min_size=1, max_size=80)
layouts = st.builds(
    MicroBatcher, st.floats(1, 200), st.integers(1, 9), st.integers(1, 4), st.none() | st.floats(5, 1000)
)


class Lengths:
    def __init__(self, seconds, mixes_lengths=False):
        self.mixes_lengths = mixes_lengths
        self.samples = np.sort(np.asarray(seconds) * 16000).astype(np.int64)

    def count(self, epoch):
        return len(self.samples)

    def lengths(self, epoch, items):
        return self.samples[items]


@pytest.fixture(scope="module")
def librispeech_lengths(shared):
    import soundfile

    paths = [path for path in (shared / "speech/librispeech/train").rglob("*") if path.suffix == ".opus"]
    return np.array([soundfile.info(path).duration for path in paths])


@seeded
@given(durations, st.floats(0.5, 500), st.integers(1, 3), st.integers(0, 99), layouts, st.booleans())
def test_every_utterance_reaches_one_rank_once_an_epoch(seconds, batch_s, num_epochs, seed, layout, mixed):
    used = Counter()
    for update in Sampler(Lengths(seconds, mixed), seed, batch_s, num_epochs).updates(SamplerState()):
        assert len(update.sampled) >= 1
        for rank in range(layout.world_size):
            used.update(pair for part in layout.for_rank(update.sampled, rank) for pair in part.sampled.pairs())
    assert used == {(epoch, item): 1 for epoch in range(num_epochs) for item in range(len(seconds))}


@seeded
@given(durations, st.floats(0.5, 500), st.integers(0, 12))
def test_a_position_is_all_that_a_resume_needs(seconds, batch_s, stop):
    whole = list(Sampler(Lengths(seconds), 1, batch_s, num_updates=14).updates(SamplerState()))
    rest = list(Sampler(Lengths(seconds), 1, batch_s, num_updates=14).updates(whole[stop].after))
    assert [(u.sampled.pairs(), u.after) for u in rest] == [(u.sampled.pairs(), u.after) for u in whole[stop + 1 :]]


@seeded
@given(durations, layouts)
def test_micro_batches_fit_and_are_the_smallest_multiple_that_does(seconds, layout):
    draws = SampledItems.of(Lengths(seconds), np.arange(len(seconds)))
    parts, multiple = layout.split(draws), layout.world_size * layout.accum_grad
    assert all(len(part) == 1 or layout.padded_cost_s(part) <= layout.max_duration_s * (1 + 1e-9) for part in parts)
    assert len(parts) % multiple == 0 or len(parts) == len(seconds)
    costs, fewest = layout.costs_s(draws.lengths), [0]
    for stop in range(1, len(costs) + 1):  # dynamic programming over the sorted costs
        starts = [s for s in range(stop) if s == stop - 1 or (stop - s) * costs[stop - 1] <= layout.max_duration_s]
        fewest.append(1 + min(fewest[start] for start in starts))
    assert fewest[-1] <= len(parts) < fewest[-1] + multiple


def test_mixed_lengths_leave_no_trend_within_an_epoch():
    seconds = np.random.default_rng(0).uniform(1, 15, 3000)
    for mixed in (False, True):
        updates = Sampler(Lengths(seconds, mixed), 0, 100, 1).updates(SamplerState())
        lengths = np.concatenate([update.sampled.lengths for update in updates])
        assert np.corrcoef(lengths[1:], lengths[:-1])[0, 1] == pytest.approx(0 if mixed else 1, abs=0.1)


def test_seeds_and_epochs_each_give_another_order():
    items = Lengths(np.random.default_rng(0).uniform(1, 15, 300))
    orders = []
    for seed in (0, 1):
        updates = Sampler(items, seed, 60, 2).updates(SamplerState())
        orders += map(tuple, np.concatenate([update.sampled.items for update in updates]).reshape(2, -1))
    assert len(set(orders)) == 4


@pytest.mark.parametrize(("ranks", "per_rank_s"), [(1, 300), (2, 300), (8, 300), (8, 600), (32, 350)])
def test_librispeech_lengths_give_little_padding_and_even_loads(librispeech_lengths, ranks, per_rank_s):
    rng = np.random.default_rng(0)
    items = Lengths(rng.choice(librispeech_lengths, 281_000) + rng.uniform(-0.05, 0.05, 281_000))
    layout, real, padded, spreads, excesses = MicroBatcher(per_rank_s, ranks), 0, 0, [], []
    updates = list(islice(Sampler(items, 42, ranks * per_rank_s).updates(SamplerState()), 120))
    for update in updates:
        loads = [sum(layout.padded_cost_s(part.sampled) for part in share) for share in layout.assign(update.sampled)]
        real, padded = real + update.sampled.lengths.sum() / 16000, padded + sum(loads)
        spreads.append(1 - min(loads) / max(loads))
        excesses.append(max(loads) / np.mean(loads) - 1)
    print(f"padding {1 - real / padded:.3f}, over the mean load {max(excesses):.3f}")
    print("spread of loads (median, 95%, worst):", np.quantile(spreads, [0.5, 0.95, 1]).round(3))
    assert 0.85 <= real / len(updates) / (ranks * per_rank_s) <= 0.90
    assert 1 - real / padded < 0.05
    # An update that straddles short and long utterances can leave one rank light, but none waits long for another.
    assert np.quantile(spreads, 0.95) < 0.10 and max(excesses) < 0.10


@pytest.mark.parametrize(("mask_prob", "published_share"), [(0.65, 0.49), (0.8, 0.57)])
def test_masks_cover_the_share_that_the_reference_does_on_one_row(mask_prob, published_share):
    rng = np.random.default_rng(0)
    share = np.mean([span_mask(700, mask_prob, 10, rng, 2) for _ in range(200)])
    assert share == pytest.approx(published_share, abs=0.01) == AugmentConfig(mask_prob).masked_share


def test_eden_gives_the_published_rates():
    for epoch, rate in {3: 0.020, 10: 0.033, 33: 0.014}.items():
        update = 755 * epoch
        assert 0.045 * eden_factor(update / 7500, (epoch - 1) / 10.5, update / 5000, 0) == pytest.approx(rate, abs=1e-3)


def test_thinning_never_wants_a_checkpoint_back():
    kept = set()
    for count in range(1, 600):
        wanted = set(thinned(range(count), 3))
        assert wanted <= kept | {count - 1} and {0, count - 1} <= wanted and len(wanted) <= 4 + count.bit_length()
        kept = wanted
