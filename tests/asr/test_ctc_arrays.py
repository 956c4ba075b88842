"""The search on arrays against the one on objects, which `test_search` checks against trying every sequence."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.asr.test_search import random_log_probs
from zipssl.asr.search import ctc, token_table
from zipssl.asr.search.fusion import TokenFusion
from zipssl.asr.search.guide import Guides
from zipssl.asr.search.kneser_ney import estimate, number_words
from zipssl.asr.tokens import Tokenizer

TOKENIZER = Tokenizer(["<blk>", "▁", "a", "b", "c", "d"])


def random_guides(seed, order):
    """The model never saw d. It marks every word's start, all but the first, or none."""
    rng, marks = np.random.default_rng(seed), seed % 3
    words = (["".join(rng.choice([*"aabc"], rng.integers(1, 4))) for _ in range(3)] for _ in range(40))
    lines = ([*("▁" * (marks == 0) + ("▁" * (marks < 2)).join(each))] for each in words)
    return Guides(TokenFusion(estimate(number_words(lines), order, seed % 2).respelled(), TOKENIZER, 0.7, 0.9))


def assert_same(found, wanted):
    assert [each[:2] for each in found] == [each[:2] for each in wanted]
    for each, other in zip(found, wanted, strict=True):
        assert (each.score, *each.log_probs) == pytest.approx((other.score, *other.log_probs))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("order", "beam_size"), [(1, 3), (2, 1), (3, 40), (6, 5)])
def test_it_keeps_the_same_hypotheses_in_any_batch_and_any_chunks(monkeypatch, seed, order, beam_size):
    monkeypatch.setattr(token_table, "_MOST_CELLS", 300)
    guides, search = random_guides(seed, order), ctc.CtcSearch(torch.nn.Identity(), beam_size=beam_size)
    rows = [random_log_probs([seed, length], length, 6) for length in (9, 0, 60, 1, 31)]
    whole = search.search(pad_sequence(rows, batch_first=True), torch.tensor(list(map(len, rows))), guides)
    streams = [search.start(guides) for _ in rows]
    for start in range(0, 60, 4):
        chunks = [row[start : start + 4] for row in rows]
        search.advance(streams, pad_sequence(chunks, batch_first=True), torch.tensor(list(map(len, chunks))))
    for row, *states in zip(rows, whole, streams, strict=True):
        for state in states:
            assert_same(list(state.ranked()), ctc.prefix_beam_search(row.numpy(), beam_size, guides))


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_goes_on_alike_after_an_endpoint(monkeypatch, seed):
    guides, search = random_guides(seed, 4), ctc.CtcSearch(torch.nn.Identity(), beam_size=6)

    def sentences():
        state, found = search.start(guides), []
        for chunk in random_log_probs(seed, 48, 6).split(8):
            search.advance([state], chunk[None], torch.tensor([8]))
            found += state.ranked()
            state.restart()
        return found

    on_arrays = sentences()
    monkeypatch.setattr(ctc, "MOST_TABLE_TOKENS", 0)
    assert_same(on_arrays, sentences())


def test_threads_may_share_a_model(monkeypatch):
    monkeypatch.setattr(token_table, "_MOST_CELLS", 300)
    guides, search = random_guides(0, 6), ctc.CtcSearch(torch.nn.Identity(), beam_size=6)
    rows = [random_log_probs(seed, 200, 6) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda row: search.search(row[None], torch.tensor([200]), guides)[0], rows))
    for row, state in zip(rows, found, strict=True):
        assert_same(list(state.ranked()), ctc.prefix_beam_search(row.numpy(), 6, guides))
