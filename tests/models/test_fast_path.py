"""Each fast path against its plain twin."""

import pytest
import torch

from tests.models.helpers import random_batch, small_encoder
from zipssl.models import regularisers
from zipssl.models.regularisers import Regularisation
from zipssl.models.shapes import valid_frames
from zipssl.models.zipformer import draws
from zipssl.models.zipformer.fast import attention

NUM_SAMPLES = [12345, 9000, 2500]


def run(encoder, fast, regularisation=None, dtype=None, num_samples=NUM_SAMPLES):
    """Return the valid output frames, and the gradient of each parameter and of the input."""
    encoder.fast_path = fast
    inputs, lengths = random_batch(encoder, num_samples)
    inputs = inputs.to(encoder.mask_emb.dtype).requires_grad_()
    with torch.autocast(inputs.device.type, dtype, enabled=dtype is not None):
        encoded = encoder(inputs, lengths, regularisation=regularisation)
    frames = encoded.frames * valid_frames(encoded.lengths, encoded.frames.shape[1])
    loss = (frames * torch.randn(frames.shape, generator=torch.Generator().manual_seed(2)).to(frames.device)).sum()
    if encoded.feature_penalty is not None:
        loss = loss + encoded.feature_penalty.sum()
    leaves = dict(encoder.named_parameters(), inputs=inputs)
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return dict(zip(leaves, grads, strict=True), frames=frames.detach())


def assert_twins_agree(encoder, **options):
    torch.testing.assert_close(run(encoder, True, **options), run(encoder, False, **options), atol=1e-8, rtol=1e-7)


@pytest.mark.parametrize("num_samples", [NUM_SAMPLES, [400], [3000, 0]], ids=str)
@pytest.mark.parametrize(
    "variant",
    [
        {"output_downsampling_factor": 2},
        {"num_heads": (1, 1, 1), "downsampling_factor": (1, 3, 8), "cnn_module_kernel": (1, 31, 3)},
        {"frontend": "waveform", "feature_grad_mult": 0.1, "conv_bias": True, "do_normalize": True},
        {"frontend": "waveform", "extractor_mode": "layer_norm"},
    ],
    ids=["25 Hz", "odd sizes", "waveform", "layer norm"],
)
def test_without_regularisers(variant, num_samples, device):
    """The reference is always on the CPU. A GPU has its own front end and kernels, under the plain layers."""
    encoder = small_encoder(**variant).double()
    expected = run(encoder, False, num_samples=num_samples)
    found = run(small_encoder(**variant).double().to(device), True, num_samples=num_samples)
    # The position encoding is in fp32, whose last bits differ between devices.
    tolerances = {"cpu": {"atol": 1e-8, "rtol": 1e-7}, "cuda": {"atol": 1e-3, "rtol": 1e-4}}[device]
    torch.testing.assert_close(found, expected, check_device=False, **tolerances)


@pytest.mark.parametrize(("clock", "seed"), [(0, 0), (0, 1), (0, 2), (3000, 3), (30000, 4)])
def test_with_regularisers(clock, seed):
    assert_twins_agree(small_encoder(dropout_input=0.1).double(), regularisation=Regularisation(clock, seed))


def test_with_every_rule_firing_on_extreme_activations(monkeypatch):
    class AlwaysFires:
        def random(self):
            return 0.0

    monkeypatch.setattr(draws, "fire", lambda rules, now, _, valid: regularisers.fire(rules, now, AlwaysFires(), valid))
    monkeypatch.setattr(draws, "_SCORE_PENALTY", regularisers.FramePairPenalty(limit=0.5, weight=0.1, probability=1.0))
    encoder = small_encoder().double()
    with torch.no_grad():  # Far enough to underflow a sigmoid, even in float64.
        encoder.stacks[0].layers[0].feed_forward2.in_proj.bias[:2] = torch.tensor([1000.0, -1000.0])
    assert_twins_agree(encoder, regularisation=Regularisation(4000, 0))


@pytest.mark.parametrize("frontend", ["fbank", "waveform"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_costs_the_fast_path_about_as_much_as_the_plain(dtype, frontend, monkeypatch, device):
    monkeypatch.setattr(attention, "_SMALL_ATTENTION", 100_000)  # Only the first stack's is above it.
    encoder = small_encoder(frontend=frontend).to(device)
    exact = run(encoder, False)

    def errors(fast):
        found = run(encoder, fast, dtype=dtype)
        return torch.stack([(found[name] - exact[name]).norm() / (exact[name].norm() + 1e-3) for name in exact])

    fast, plain = errors(True), errors(False)
    assert fast.median() < 2 * plain.median()
    assert fast.quantile(0.9) < 0.1


@pytest.mark.parametrize("fast", [False, True])
def test_activation_checkpointing_changes_no_gradient(fast, device, repeatable):
    encoder, now = small_encoder().to(device), Regularisation(0, 5)
    kept = run(encoder, fast, now)
    encoder.activation_checkpointing = True
    torch.testing.assert_close(run(encoder, fast, now), kept, atol=0, rtol=0)
