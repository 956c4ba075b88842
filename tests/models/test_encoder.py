from dataclasses import asdict, replace

import pytest
import torch

from tests.models.helpers import random_batch, small_encoder
from zipssl.errors import UserError
from zipssl.models.registry import FAMILIES, build_encoder
from zipssl.models.regularisers import Regularisation
from zipssl.models.shapes import count_rows, round_up_frames
from zipssl.models.zipformer.config import PRESETS, ZipformerConfig

VARIANTS = [
    asdict(PRESETS["tiny"]),
    {"frontend": "fbank", "output_downsampling_factor": 2},
    {"frontend": "waveform", "do_normalize": True},
    {"frontend": "waveform", "extractor_mode": "layer_norm", "conv_bias": True},
    {"family": "zapformer"},
    {"family": "zapformer", "frontend": "waveform", "output_downsampling_factor": 2, "downsampling_factor": (1, 3, 2)},
]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    "variant", VARIANTS, ids=["tiny", "25 Hz", "waveform", "layer norm", "zapformer", "folded by 3"]
)
@torch.no_grad()
def test_an_utterance_is_the_same_alone_and_in_a_batch(variant, fast, device):
    encoder = small_encoder(**variant).to(device)
    encoder.fast_path = fast
    num_samples = [12345, 7001, 2500, 720, 400, 150, 0]
    inputs, lengths = random_batch(encoder, num_samples)
    batch = encoder(inputs, lengths)
    assert batch.frames.isfinite().all()
    assert batch.lengths.tolist() == [encoder.config.num_output_frames(count) for count in num_samples]
    for row, length in enumerate(lengths):
        alone = encoder(inputs[row : row + 1, :length], length[None])
        torch.testing.assert_close(alone.frames[0], batch.frames[row, : batch.lengths[row]], atol=1e-5, rtol=1e-5)
        if batch.feature_penalty is not None:
            torch.testing.assert_close(alone.feature_penalty[0], batch.feature_penalty[row])


def test_masked_filterbank_frames_never_reach_the_encoder(device):
    encoder = small_encoder().to(device)
    inputs, lengths = random_batch(encoder, [6400])
    mask = (torch.arange(20, device=device) % 7 < 3)[None]
    changed = inputs + 5 * mask.repeat_interleave(2, dim=1)[:, :, None]
    assert torch.equal(*(encoder(x, lengths, frame_mask=mask).frames for x in (inputs, changed)))


def test_draws_depend_on_the_seed_alone(device, repeatable):
    encoder = small_encoder(dropout_input=0.1).to(device)
    inputs, lengths = random_batch(encoder, [9000, 7000, 5000])

    def gradient(seed):
        frames = encoder(inputs, lengths, regularisation=Regularisation(100, seed)).frames
        grads = torch.autograd.grad(frames.square().sum(), list(encoder.parameters()), materialize_grads=True)
        return torch.cat([grad.flatten() for grad in grads])

    first, other = gradient(1), gradient(2)
    torch.manual_seed(99)
    assert torch.equal(first, gradient(1))
    assert not torch.allclose(first, other)


def test_many_lengths_share_few_shapes_at_little_waste():
    lengths = range(150, 751)
    rounded = [round_up_frames(length, 8) for length in lengths]
    heights = {length: count_rows(torch.empty(4, length, 96)) for length in set(rounded)}
    assert all(padded % 8 == 0 and length <= padded for length, padded in zip(lengths, rounded, strict=True))
    assert all(height >= 4 * length for length, height in heights.items())
    assert len(heights) <= 32
    assert sum(heights[padded] for padded in rounded) < 1.05 * 4 * sum(lengths)


@pytest.mark.parametrize(
    "sizes", [{"num_heads": (4, 4)}, {"cnn_module_kernel": (4,) * 6}, {"encoder_dim": (64,) * 6}, {"frontend": "mfcc"}]
)
def test_impossible_sizes_are_explained(sizes):
    with pytest.raises(UserError, match="cannot be"):
        ZipformerConfig(**sizes)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_quick_first_weights_let_the_layers_act_from_the_start(family):
    def share_from_other_frames(first_weights):
        torch.manual_seed(0)
        encoder = build_encoder(replace(FAMILIES[family].presets["tiny"], first_weights=first_weights)).eval()
        inputs, lengths = random_batch(encoder, [32000])
        changed = inputs.clone()
        changed[:, 104:112] = inputs[:, :8]  # just after the frames that are compared
        before, after = (encoder(each, lengths).frames[0, 48:52] for each in (inputs, changed))
        return (after - before).norm() / before.norm()

    assert 1 > share_from_other_frames("quick") > 5 * share_from_other_frames("published")
