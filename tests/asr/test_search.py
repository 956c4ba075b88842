"""On tiny cases, a wide beam must find what trying every sequence finds."""

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.finetune.tones import padded, untrained
from zipssl.asr.config import HeadSettings
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.asr.heads.transducer import TransducerHead
from zipssl.asr.search import attention, ctc
from zipssl.asr.search.fusion import read_fusion
from zipssl.asr.search.hypothesis import Hypothesis
from zipssl.asr.search.transducer import TransducerSearch
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import Tokenizer

WIDE = 10_000
# Bigrams in log10 without back-off, so that the test can score a sentence by itself.
BIGRAMS = {
    "<s>": {"a": -0.9, "ab": -0.1, "</s>": -1.5},
    "a": {"a": -0.2, "ab": -1.1, "</s>": -0.6},
    "ab": {"a": -0.3, "ab": -0.8, "</s>": -0.4},
}


def random_log_probs(seed, num_frames, vocab_size):
    return torch.from_numpy(2 * np.random.default_rng(seed).standard_normal((num_frames, vocab_size))).log_softmax(1)


def every_ctc_sequence(log_probs):
    totals = defaultdict(float)
    for path in itertools.product(range(log_probs.shape[1]), repeat=len(log_probs)):
        tokens = tuple(token for token, _ in itertools.groupby(path) if token)
        totals[tokens] += math.exp(log_probs[range(len(path)), path].sum())
    return {tokens: math.log(total) for tokens, total in totals.items()}


def test_ctc_greedy_merges_repeats_and_keeps_those_across_a_blank():
    assert ctc.greedy_search(np.eye(3)[[1, 1, 0, 1, 2, 2, 0]])[:2] == ((1, 1, 2), (0, 3, 4))


@pytest.mark.parametrize("seed", range(8))
def test_prefix_search_equals_exhaustive_search(seed):
    log_probs = random_log_probs(seed, 5, 4).numpy()
    wanted, found = every_ctc_sequence(log_probs), ctc.prefix_beam_search(log_probs, WIDE)
    assert {each.tokens: each.score for each in found} == pytest.approx(wanted)
    assert found[0].tokens == max(wanted, key=wanted.get)
    assert all(len(each.frames) == len(each.tokens) and sorted({*each.frames}) == [*each.frames] for each in found)


@pytest.mark.parametrize("seed", range(8))
def test_prefix_search_with_a_word_model_equals_exhaustive_search(tmp_path, seed):
    pairs = [f"{score} {first} {second}" for first, row in BIGRAMS.items() for second, score in row.items()]
    words = [f"-1 {word} 0" for word in ("<s>", "</s>", "a", "ab")]
    lines = ["\\data\\", "ngram 1=4", "ngram 2=9", "\\1-grams:", *words, "\\2-grams:", *pairs, "\\end\\"]
    (tmp_path / "lm.arpa").write_text("\n".join(lines))
    tokenizer, log_probs = Tokenizer(["<blk>", "▁", "a", "b"]), random_log_probs(seed, 5, 4).numpy()
    wanted = {}
    for tokens, acoustic in every_ctc_sequence(log_probs).items():
        said = tokenizer.decode(tokens).split()
        if set(said) <= {"a", "ab"}:
            log10 = sum(BIGRAMS[first][second] for first, second in itertools.pairwise(["<s>", *said, "</s>"]))
            wanted[tokens] = acoustic + 0.8 * math.log(10) * log10 + 0.3 * len(said)
    fusion = read_fusion(tmp_path / "lm.arpa", tokenizer, Normalisation(), 0.8, 0.3)
    found = ctc.prefix_beam_search(log_probs, WIDE, fusion)
    assert found[0].tokens == max(wanted, key=wanted.get)
    assert {each.tokens: each.score for each in found if each.tokens in wanted} == pytest.approx(wanted)


def sharp_transducer(seed):
    torch.manual_seed(seed)
    head = TransducerHead(8, 4, HeadSettings(use_transducer=True)).requires_grad_(False)
    for layer in (head.encoder_proj, head.decoder_proj, head.output):
        layer.weight *= 5
    return head


def next_log_probs(head, frame, tokens, blank_penalty):
    logits = head.join(head.encoder_proj(frame) + head.predict(torch.tensor([[-1, 0, *tokens][-2:]]))[0])
    return (logits - blank_penalty * (torch.arange(4) == 0)).log_softmax(0).tolist()


@pytest.mark.parametrize("seed", range(6))
def test_modified_beam_search_equals_exhaustive_search(seed):
    head, frames, lengths, penalty = sharp_transducer(seed), torch.randn(3, 4, 8), [4, 1, 3], 0.5 * (seed % 2)
    beams = TransducerSearch(head, 1, penalty).modified_beam(frames, torch.tensor(lengths), WIDE)
    for row, length, beam in zip(frames, lengths, beams, strict=True):
        paths = [((), 0.0)]
        for frame in row[:length]:
            paths = [
                (tokens if token < 2 else (*tokens, token), score + log_prob)  # <unk> counts as blank.
                for tokens, score in paths
                for token, log_prob in enumerate(next_log_probs(head, frame, tokens, penalty))
            ]
        wanted = {tokens: np.logaddexp.reduce([s for t, s in paths if t == tokens]) for tokens in dict(paths)}
        assert {each.tokens: each.score for each in beam} == pytest.approx(wanted, abs=1e-4)
        assert beam[0].tokens == max(wanted, key=lambda tokens: wanted[tokens] / (len(tokens) + 2))


@pytest.mark.parametrize("seed", range(4))
def test_batched_greedy_search_equals_a_plain_loop_and_a_beam_of_one(seed):
    head, frames, lengths = sharp_transducer(seed), torch.randn(4, 12, 8), torch.tensor([12, 1, 7, 0])
    search = TransducerSearch(head, 1, blank_penalty=0.3)
    found = search.greedy(frames, lengths)
    for row, length, hypothesis in zip(frames, lengths, found, strict=True):
        tokens, times = [], []
        for time, frame in enumerate(row[:length]):
            if (best := int(np.argmax(next_log_probs(head, frame, tokens, 0.3)))) > 1:
                tokens, times = [*tokens, best], [*times, time]
        assert hypothesis[:2] == (tuple(tokens), tuple(times))
    assert [beam[0][:2] for beam in search.modified_beam(frames, lengths, 1)] == [each[:2] for each in found]


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_rescoring_a_wide_beam_equals_exhaustive_search(seed):
    head, frames, log_probs = untrained(seed=seed).attention, torch.randn(3, 32), random_log_probs(seed, 3, 3).numpy()
    wanted = every_ctc_sequence(log_probs)
    for tokens in wanted:
        steps = head(frames[None], Targets(*padded([tokens]), torch.tensor([3])))[0].log_softmax(1)
        wanted[tokens] += 2 * float(steps[range(len(steps)), [*tokens, 0]].sum())
    best = attention.rescore(head, frames, ctc.prefix_beam_search(log_probs, WIDE), scale=2.0)
    assert (best.tokens, best.score) == (max(wanted, key=wanted.get), pytest.approx(max(wanted.values()), abs=1e-4))


@torch.no_grad()
def test_an_attention_decoder_that_never_ends_is_stopped():
    head = untrained().attention
    head.output.bias[3] = 1e3
    assert attention.greedy_batch(head, torch.randn(1, 5, 32), torch.tensor([5]), [7]) == [Hypothesis((3,) * 7)]
