"""On tiny cases, a wide beam must find what trying every sequence finds."""

import itertools
import math
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.finetune.tones import padded, untrained
from zipssl.asr.config import HeadSettings
from zipssl.asr.heads.ctc import CtcHead
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.asr.heads.transducer import TransducerHead
from zipssl.asr.search import attention, ctc
from zipssl.asr.search.fusion import read_fusion
from zipssl.asr.search.guide import Guides
from zipssl.asr.search.hot_words import HotWords, parse_phrases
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
    (state,) = ctc.CtcSearch(torch.nn.Identity()).search(torch.eye(3)[None, [1, 1, 0, 1, 2, 2, 0]], torch.tensor([7]))
    assert state.best()[:2] == ((1, 1, 2), (0, 3, 4))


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
    found = ctc.prefix_beam_search(log_probs, WIDE, Guides(fusion))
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


def hot_words(symbols, *phrases):
    return Guides(HotWords(parse_phrases(phrases), Tokenizer(["<blk>", *symbols]), Normalisation(), 0.7))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("bonus", [0, 0.7])
def test_modified_beam_search_equals_exhaustive_search(seed, bonus):
    head, frames, lengths, penalty = sharp_transducer(seed), torch.randn(3, 4, 8), [4, 1, 3], 0.5 * (seed % 2)
    guides = hot_words(["<unk>", "▁", "a"], "aa") if bonus else Guides()
    states = TransducerSearch(head, 1, penalty, WIDE).search(frames, torch.tensor(lengths), guides)
    for row, length, beam in zip(frames, lengths, (list(state.ranked()) for state in states), strict=True):
        paths = [((), 0.0)]
        for frame in row[:length]:
            paths = [
                (tokens if token < 2 else (*tokens, token), score + log_prob)  # <unk> counts as blank.
                for tokens, score in paths
                for token, log_prob in enumerate(next_log_probs(head, frame, tokens, penalty))
            ]
        wanted = {tokens: np.logaddexp.reduce([s for t, s in paths if t == tokens]) for tokens in dict(paths)}
        for tokens in wanted:
            wanted[tokens] += 2 * bonus * "".join(" a"[token - 2] for token in tokens).split().count("aa")
        assert {each.tokens: each.score for each in beam} == pytest.approx(wanted, abs=1e-4)
        assert beam[0].tokens == max(wanted, key=lambda tokens: wanted[tokens] / (len(tokens) + 2))


@pytest.mark.parametrize("seed", range(4))
def test_batched_greedy_search_equals_a_plain_loop_and_a_beam_of_one(seed):
    head, frames, lengths = sharp_transducer(seed), torch.randn(4, 12, 8), torch.tensor([12, 1, 7, 0])
    found, in_beam = (
        [state.best() for state in TransducerSearch(head, 1, 0.3, size).search(frames, lengths)] for size in (None, 1)
    )
    for row, length, hypothesis in zip(frames, lengths, found, strict=True):
        tokens, times = [], []
        for time, frame in enumerate(row[:length]):
            if (best := int(np.argmax(next_log_probs(head, frame, tokens, 0.3)))) > 1:
                tokens, times = [*tokens, best], [*times, time]
        assert hypothesis[:2] == (tuple(tokens), tuple(times))
    assert [each[:2] for each in in_beam] == [each[:2] for each in found]
    assert sum((each.log_probs for each in in_beam), ()) == pytest.approx(sum((each.log_probs for each in found), ()))


def frame_search(head, beam_size, seed):
    if head == "transducer":
        return TransducerSearch(sharp_transducer(seed), 1, 0.3, beam_size)
    torch.manual_seed(seed)
    return ctc.CtcSearch(CtcHead(8, 4).requires_grad_(False), 0.3, beam_size)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("beam_size", [None, 3])
@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_streams_in_any_chunks_give_what_each_gives_whole_and_alone(head, beam_size, seed):
    search, frames = frame_search(head, beam_size, seed), 2 * torch.randn(3, 40, 8)
    guides = [hot_words(["<unk>", "▁", "a"], "aa", "a a") if beam_size and row else Guides() for row in range(3)]
    states = [search.start(each) for each in guides]
    while min(state.num_frames for state in states) < 40:
        chunks = [row[state.num_frames :][: torch.randint(4, ())] for row, state in zip(frames, states, strict=True)]
        search.advance(states, pad_sequence(chunks, batch_first=True), torch.tensor([len(each) for each in chunks]))
    for row, state, each in zip(frames, states, guides, strict=True):
        whole, found = search.search(row[None], torch.tensor([40]), each)[0].best(final=True), state.best(final=True)
        assert whole.tokens and found[:2] == whole[:2]
        assert (found.score, *found.log_probs) == pytest.approx((whole.score, *whole.log_probs), abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("head", ["ctc", "transducer"])
def test_a_restart_at_any_frame_neither_repeats_nor_loses_a_token(head, seed):
    search, frames = frame_search(head, None, seed), 2 * torch.randn(1, 15, 8).repeat_interleave(2, 1)
    whole, state, emitted = search.search(frames, torch.tensor([30]))[0].best(), search.start(), []
    for chunk in frames.split(3, 1):
        search.advance([state], chunk, torch.tensor([3]))
        emitted += zip(*(best := state.best(final=True))[:2], strict=True)
        assert state.trailing_blank_frames == (state.num_frames - 1 - best.frames[-1] if best.tokens else 3)
        state.restart()
    assert emitted == list(zip(*whole[:2], strict=True))


@pytest.mark.parametrize("seed", range(4))
def test_hot_words_add_their_bonus_wherever_they_stand_as_whole_words(seed):
    symbols, log_probs = ["▁", "a", "b", "▁ab"], random_log_probs(seed, 5, 5).numpy()
    bonuses = {"ab": 0.7, "a": 0.7, "a b": 2 * 2.0, "b a b": 3 * 0.7, "bb": 2 * -1.0}
    wanted = every_ctc_sequence(log_probs)
    for tokens in wanted:
        text = f" {Tokenizer(['<blk>', *symbols]).decode(tokens)} "
        wanted[tokens] += sum(bonus * len(re.findall(f"(?= {each} )", text)) for each, bonus in bonuses.items())
    found = ctc.prefix_beam_search(log_probs, WIDE, hot_words(symbols, "AB", "a", "a b :2", "b a b", "bb\t-1"))
    assert {each.tokens: each.score for each in found} == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("text", "bonus"),
    [("a Zo", 2), ("a Zo.", 2), ('"Zo," a', 2), ("Zoa.", 0), ("Zo-a", 0), ("a.Z.", 4), ("a.Z", 0)],
)
def test_a_hot_word_beside_punctuation_is_a_whole_word(text, bonus):
    tokenizer = Tokenizer(["<blk>", "<unk>", "▁", *'Zoa.,"-'])
    guide = HotWords(parse_phrases(["Zo", "a.Z."]), tokenizer, Normalisation("keep", keep_punctuation=True), 1.0)
    state, total = guide.start, 0.0
    for token in tokenizer.encode(text):
        state, score = guide.advance(state, token)
        total += score
    assert total + guide.finish(state) == pytest.approx(bonus)


def test_a_table_without_unk_leaves_out_the_hot_words_that_it_cannot_spell(capsys):
    tokenizer = Tokenizer(["<blk>", "▁", "z", "o"])
    assert tokenizer.lost_characters(["zoë ëë", "zo"]) == {"ë": 3}
    HotWords(parse_phrases(["zoë", "ëë", "zo"]), tokenizer, Normalisation(), 1.0)
    assert "cannot spell 2 hot words" in capsys.readouterr().err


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
