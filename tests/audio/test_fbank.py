"""The filterbank in torch, against the one in numpy."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from zipssl.audio import fbank_torch
from zipssl.audio.fbank import POWER_FLOOR, mel_filters, spectra
from zipssl.audio.fbank_torch import batch_fbank
from zipssl.audio.io import read_audio
from zipssl.data.waveforms import encoder_inputs
from zipssl.models.zipformer.config import ZipformerConfig

LENGTHS = [4001, 0, 1, 79, 80, 81, 119, 121, 239, 240, 399, 400, 1600]


def exact_fbank(samples):
    """numpy's steps in float64. In fp32 they are themselves over 1e-4 off in a nearly empty bin."""
    mirrored = np.pad(samples.astype(np.float64), (120, 400), mode="symmetric" if len(samples) else "constant")
    windows = mirrored[160 * np.arange((len(samples) + 80) // 160)[:, None] + np.arange(400)]
    power = np.abs(spectra(windows)) ** 2
    return np.log(np.maximum(power @ mel_filters(), POWER_FLOOR))


def test_every_row_has_its_own_edges_whatever_the_padding_or_autocast(device):
    torch.manual_seed(0)
    waveforms = 0.1 * torch.randn(len(LENGTHS), max(LENGTHS)) + 0.02
    for row, length in zip(waveforms, LENGTHS, strict=True):
        row[length:] = torch.nan
    with torch.autocast(device, torch.bfloat16):
        features, lengths = batch_fbank(waveforms.to(device), torch.tensor(LENGTHS))
    assert features.dtype == torch.float32 and lengths.is_cpu
    for row, samples, found, length in zip(waveforms.numpy(), LENGTHS, features.cpu().numpy(), lengths, strict=True):
        np.testing.assert_allclose(found[:length], exact_fbank(row[:samples]), atol=1e-4, rtol=0)
        assert not found[length:].any()
    for samples in (0, 79):
        assert batch_fbank(torch.zeros(2, samples, device=device), torch.tensor([samples, 0]))[0].shape == (2, 0, 80)


def test_real_speech_differs_only_by_rounding_in_nearly_empty_bins(shared, device):
    waveforms = [read_audio(path) for path in sorted((shared / "speech/librispeech/dev").rglob("*.opus"))[::50]]
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, waveforms)), batch_first=True)
    expected, lengths = encoder_inputs(waveforms, ZipformerConfig().input_spec)
    found, found_lengths = batch_fbank(padded.to(device), torch.tensor(list(map(len, waveforms))))
    errors = (found.cpu() - expected).abs()
    is_audible = expected > expected.amax(dim=2, keepdim=True) - 10  # within 43 dB of the frame's loudest
    assert torch.equal(found_lengths, lengths) and errors[is_audible].max() < 1e-4 and errors.max() < 2e-3


def test_a_first_call_in_inference_mode_does_not_stop_gradients():
    fbank_torch._matrices.cache_clear()
    waveforms, lengths = torch.randn(1, 800), torch.tensor([800])
    with torch.inference_mode():
        batch_fbank(waveforms, lengths)
    batch_fbank(waveforms.requires_grad_(), lengths)[0].sum().backward()
    assert waveforms.grad.all()


@pytest.mark.parametrize(("frontend", "expected"), [("fbank", [10, 3]), ("waveform", [1600, 500])])
def test_inputs_are_made_without_reading_from_the_device(frontend, expected, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # the meta device has none
    waveforms = [np.zeros(length, np.float32) for length in (1600, 500)]
    inputs, lengths = encoder_inputs(waveforms, ZipformerConfig(frontend=frontend).input_spec, "meta")
    assert inputs.is_meta and inputs.shape[:2] == (2, expected[0]) and lengths.tolist() == expected
