"""icefall's front end in training. tests/finetune/test_icefall_parity.py has its reference vectors."""

import pytest
import torch

from tests.models.helpers import random_batch, small_encoder
from zipssl.audio.fbank_torch import with_context
from zipssl.models.regularisers import Regularisation


@pytest.fixture(scope="module")
def encoder():
    return small_encoder(frontend="conv2d")


@pytest.mark.parametrize("seed", range(3))
def test_masked_audio_never_reaches_the_encoder(encoder, seed):
    generator, spec = torch.Generator().manual_seed(seed), encoder.config.input_spec
    mask, lengths = torch.rand(2, 20, generator=generator) < 0.5, torch.tensor([40, 26])
    mask[0, 0] = mask[1, 12] = True
    fbank, other = torch.randn(2, 2, 40, 80, generator=generator)
    outputs = [
        encoder(with_context(each, lengths, spec), lengths + 7, frame_mask=mask)
        for each in (fbank, torch.where(mask.repeat_interleave(2, dim=1)[:, :, None], other, fbank))
    ]
    assert outputs[0].lengths.tolist() == [20, 13] and torch.equal(outputs[0].frames, outputs[1].frames)


def test_gradients_do_not_depend_on_padding(encoder):
    inputs, lengths = random_batch(encoder, [6000, 3500])
    now, grads = Regularisation(100.0, 1, every_rule_fires=True), []
    for batch in (inputs, torch.cat([inputs, torch.full((2, 9, 80), 1e30)], dim=1)):
        frames, counts, _ = encoder.frontend.embed(batch, lengths, True, None, now)
        loss = sum(row[:count].sin().sum() for row, count in zip(frames, counts, strict=True))
        grads.append(torch.autograd.grad(loss, list(encoder.frontend.parameters())))
    for first, second in zip(*grads, strict=True):
        torch.testing.assert_close(first, second, rtol=0, atol=1e-4 * float(first.abs().max()))
    assert not torch.equal(frames, encoder.frontend(batch, lengths, True).frames)


def test_it_trains_under_autocast(encoder):
    inputs, lengths = random_batch(encoder, [3000, 2000])
    with torch.autocast("cpu", torch.bfloat16):
        frames = encoder.frontend.embed(inputs, lengths, True, None, Regularisation(0.0, 1, every_rule_fires=True))[0]
    grads = torch.autograd.grad(frames.float().square().sum(), list(encoder.frontend.parameters()))
    assert frames.dtype == torch.bfloat16 and all(grad.isfinite().all() and grad.any() for grad in grads)
