"""The causal Zipformer: its masked pass on every path, its steps, and its start from a non-causal encoder."""

from collections import Counter

import pytest
import torch
from torch.nn import functional

from tests.models.helpers import random_batch, small_encoder
from tests.models.test_fast_path import assert_twins_agree
from zipssl.errors import UserError
from zipssl.models import regularisers
from zipssl.models.chunking import Chunking
from zipssl.models.regularisers import Regularisation
from zipssl.models.zipformer import draws
from zipssl.models.zipformer.config import PRESETS

CHUNKINGS = [Chunking(4, 8), Chunking(8, 20), Chunking(16, -1), Chunking(64, 64), Chunking()]
WAVEFORM = {"frontend": "waveform", "extractor_mode": "layer_norm"}


def causal_encoder(chunking=None, **changes):
    encoder = small_encoder(**{"causal": True, "chunk_size": (4, 8, -1), "left_context_frames": (4, 16, -1)} | changes)
    encoder.chunking = chunking or encoder.chunking
    return encoder.double()


def encode(encoder, inputs, lengths, **options):
    return encoder(inputs.double(), lengths, **options).frames


def encode_in_steps(encoder, steps, inputs, lengths):
    state, outputs = steps.initial_state(len(inputs)), []
    padded = functional.pad(inputs.double(), (0, 0) * (inputs.ndim - 2) + (0, steps.window), value=3.0)
    for start in range(0, inputs.shape[1], steps.shift):
        frames, state = steps(padded[:, start : start + steps.window], (lengths - start).clamp(0, steps.window), state)
        outputs.append(frames)
    return torch.cat(outputs, dim=1)


@pytest.mark.parametrize("chunking", CHUNKINGS, ids=str)
def test_padding_changes_no_output(chunking):
    encoder = causal_encoder(chunking)
    inputs, lengths = random_batch(encoder, [22345, 9000, 2500, 700])
    together = encode(encoder, inputs, lengths)
    for row, length in enumerate(lengths):
        alone = encode(encoder, inputs[row : row + 1, :length], length[None])[0]
        torch.testing.assert_close(together[row, : len(alone)], alone)


@pytest.mark.parametrize("fast", [False, True])
def test_no_frame_hears_a_later_chunk_whatever_is_drawn(fast):
    encoder = causal_encoder(chunk_size=(4, 8))
    encoder.fast_path = fast
    inputs, lengths = random_batch(encoder, [16000, 12000])
    changed = inputs + (torch.arange(inputs.shape[1]) >= 2 * 24)[:, None]
    for seed in range(6):
        first, second = (encode(encoder, x, lengths, regularisation=Regularisation(0, seed)) for x in (inputs, changed))
        assert torch.equal(first[:, :24], second[:, :24]) and not torch.equal(first[:, 24], second[:, 24])


@pytest.mark.parametrize("chunking", CHUNKINGS, ids=str)
def test_the_hand_written_path_equals_the_plain_one(chunking):
    assert_twins_agree(causal_encoder(chunking, cnn_module_kernel=(15, 1, 5)))


@pytest.mark.parametrize(("clock", "seed"), [(0, 0), (0, 1), (0, 2), (3000, 3), (30000, 4)])
def test_the_hand_written_path_equals_it_with_regularisers(clock, seed, monkeypatch):
    monkeypatch.setattr(draws, "_SCORE_PENALTY", regularisers.FramePairPenalty(limit=0.5, weight=0.1, probability=0.5))
    assert_twins_agree(causal_encoder(), regularisation=Regularisation(clock, seed))


def test_the_draw_has_icefalls_odds_and_depends_only_on_its_key():
    encoder = small_encoder(causal=True)
    drawn = [encoder._draw_chunking(Regularisation(0, seed)) for seed in range(4800)]
    assert drawn[:50] == [encoder._draw_chunking(Regularisation(9000, seed)) for seed in range(50)]
    counts = Counter(drawn)
    assert 1100 < counts.pop(Chunking()) < 1300
    assert counts.keys() == {(size, left) for size in (16, 32, 64) for left in (64, 128, 256, -1)}
    assert all(240 < count < 360 for count in counts.values())
    assert (encoder.valid_chunking, encoder.chunking) == ((16, 64), (-1, -1))


@pytest.mark.parametrize("variant", [{}, {"output_downsampling_factor": 2}, WAVEFORM], ids=str)
@pytest.mark.parametrize("chunking", [Chunking(4, 8), Chunking(8, 20), Chunking(16, 0)], ids=str)
def test_steps_equal_the_masked_pass_to_the_last_frame(chunking, variant):
    encoder = causal_encoder(chunking, **variant)
    inputs, lengths = random_batch(encoder, [22345, 10240, 2500, 700])
    masked, stepped = (
        encode(encoder, inputs, lengths),
        encode_in_steps(encoder, encoder.in_steps(chunking), inputs, lengths),
    )
    for row, length in enumerate(encoder.config.output_lengths(lengths)):
        torch.testing.assert_close(stepped[row, :length], masked[row, :length], atol=1e-6, rtol=0)


def test_a_converted_encoder_is_unchanged_without_chunks():
    before, after = small_encoder().double(), causal_encoder()
    after.load_state_dict(after.converted_state(before.state_dict()))
    inputs, lengths = random_batch(before, [12345, 12345])
    torch.testing.assert_close(encode(after, inputs, lengths), encode(before, inputs, lengths))
    assert after.converted_state(after.state_dict()).keys() == after.state_dict().keys()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"causal": True, "chunk_size": (16, 20)}, "multiples of 8"),
        ({"causal": True, "chunk_size": (0,)}, "multiples of 8"),
        ({"causal": True, "left_context_frames": (-2,)}, "-1 for no limit"),
        ({"chunk_size": (16,)}, "Add --causal 1"),
        ({"causal": True, "frontend": "waveform"}, "normalises over the whole utterance"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        PRESETS["base"].with_flags(flags)
