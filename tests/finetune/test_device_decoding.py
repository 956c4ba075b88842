"""Decoding in batches on a device, against one utterance at a time on the CPU."""

import numpy as np
import pytest
import torch

from finetune.references import References
from tests.finetune import tones
from zipssl.asr.loading import load_model
from zipssl.asr.recognizer import Recognizer
from zipssl.asr.search import attention
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.search.transducer import TransducerSearch
from zipssl.asr.text import Normalisation
from zipssl.data.corpus import Corpus


@pytest.mark.parametrize(
    ("method", "head"),
    [
        ("greedy_search", "ctc"),
        ("greedy_search", "transducer"),
        ("greedy_search", "attention"),
        ("prefix_beam_search", "ctc"),
        ("modified_beam_search", "transducer"),
        ("attention_rescoring", "ctc"),
    ],
)
def test_a_batch_on_the_device_gives_each_utterances_own_tokens(checkpoint, texts, device, method, head):
    clips = [tones.speak(text)[0] for text in texts[:6]]
    search = SearchSettings(decoding_method=method, head=head)
    on_cpu = Recognizer(load_model(checkpoint), search, "cpu")
    alone = [on_cpu.search([clip])[0].tokens for clip in clips]
    together = Recognizer(load_model(checkpoint), search, device).search(clips)
    assert [each.tokens for each in together] == alone and all(alone)


@torch.no_grad()
def test_the_greedy_transducer_search_reads_nothing_back_from_a_device():
    """The meta device has no values, so any read raises."""
    search = TransducerSearch(tones.untrained().transducer.to("meta"), 1)
    frames, lengths = torch.empty(2, 5, 32, device="meta"), torch.tensor([5, 3], device="meta")
    assert search.greedy_emissions(search.start().prefixes * 2, frames, lengths)[0].shape == (2, 5)


@torch.no_grad()
def test_each_row_of_the_attention_search_stops_at_its_own_limit(device):
    head = tones.untrained().attention.to(device)
    head.output.bias[3] = 1e3
    frames, lengths = torch.randn(3, 5, 32, device=device), torch.tensor([5, 0, 2], device=device)
    assert [each.tokens for each in attention.greedy_batch(head, frames, lengths, [2, 0, 4])] == [(3, 3), (), (3,) * 4]


@pytest.mark.parametrize("ahead_s", [1, 1000])
def test_audio_that_is_read_ahead_keeps_its_order_and_its_faults(tmp_path, texts, ahead_s):
    clips = {f"clip{index}": (tones.speak(text)[0], text) for index, text in enumerate(texts)}
    corpus = Corpus.open(tones.write_cuts(tmp_path / "cuts.jsonl", clips))
    (tmp_path / "clip3.wav").unlink()
    plain, threaded = (References(corpus, Normalisation()) for _ in range(2))
    for found, expected in zip(threaded.clips(16000 * ahead_s), plain.clips(), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert [corpus.cut_id(row) for row in threaded.unreadable] == ["clip3"]
