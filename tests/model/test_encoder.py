import pytest
import torch

from tests.model.helpers import random_batch, small_encoder
from zipcore.errors import UserError
from zipcore.zipformer.config import EncoderConfig
from zipcore.zipformer.regularisers import Balancer, Regularisation, Whiten

VARIANTS = [
    {"frontend": "fbank"},
    {"frontend": "fbank", "output_downsampling_factor": 2},
    {"frontend": "waveform", "do_normalize": True},
    {"frontend": "waveform", "extractor_mode": "layer_norm", "conv_bias": True},
]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@torch.no_grad()
def test_an_utterance_is_the_same_alone_and_in_a_batch(variant, fast):
    encoder = small_encoder(**variant)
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


def test_masked_filterbank_frames_never_reach_the_encoder():
    encoder = small_encoder()
    inputs, lengths = random_batch(encoder, [6400])
    mask = (torch.arange(20) % 7 < 3)[None]
    changed = inputs + 5 * mask.repeat_interleave(2, dim=1)[:, :, None]
    assert torch.equal(*(encoder(x, lengths, frame_mask=mask).frames for x in (inputs, changed)))


def test_draws_depend_on_the_seed_alone():
    encoder = small_encoder(dropout_input=0.1)
    inputs, lengths = random_batch(encoder, [9000, 7000, 5000])

    def gradient(seed):
        frames = encoder(inputs, lengths, regularisation=Regularisation(100, seed)).frames
        grads = torch.autograd.grad(frames.square().sum(), list(encoder.parameters()), materialize_grads=True)
        return torch.cat([grad.flatten() for grad in grads])

    first, other = gradient(1), gradient(2)
    torch.manual_seed(99)
    assert torch.equal(first, gradient(1))
    assert not torch.allclose(first, other)


@pytest.mark.parametrize("rule", [Balancer(0.45, 0.55, 2.0, 4.0), Whiten(1.0, groups=2)])
def test_gradient_rules_ignore_padding(rule):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 1, 30, 8) + torch.randn(8)
    valid = (torch.arange(30) < 20)[None, :, None]
    now = Regularisation(0, 0)
    alone = rule.adjust(x[:, :20], grad[:, :20].clone(), None, now)
    padded = rule.adjust(x + 50 * ~valid, grad * valid, valid, now)
    assert not torch.allclose(alone, grad[:, :20])
    torch.testing.assert_close(padded, torch.nn.functional.pad(alone, (0, 0, 0, 10)))


@pytest.mark.parametrize(
    "sizes", [{"num_heads": (4, 4)}, {"cnn_module_kernel": (4,) * 6}, {"encoder_dim": (64,) * 6}, {"frontend": "mfcc"}]
)
def test_impossible_sizes_are_explained(sizes):
    with pytest.raises(UserError, match="cannot be"):
        EncoderConfig(**sizes)
