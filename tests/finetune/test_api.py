import numpy as np
import pytest
import soundfile
import torch

import zipssl
from tests.finetune import tones
from zipssl.errors import UserError


@pytest.mark.parametrize("frontend", ["fbank", "waveform"])
def test_an_encoder_gives_any_layer_whatever_the_padding(tmp_path, frontend):
    model = tones.untrained(frontend=frontend)
    encoder = zipssl.load_encoder(str(tones.save(model, tmp_path / "m.pt")))
    waveforms, samples = 0.1 * torch.randn(3, 16000), torch.tensor([16000, 5000, 100])
    assert isinstance(encoder, torch.nn.Module) and not encoder.training and encoder.num_layers == 1
    for layer, count in (
        (None, model.encoder.config.num_output_frames),
        (0, model.encoder.config.input_spec.frames_of_samples),
        (1, None),
    ):
        features, lengths = encoder(waveforms, samples, layer=layer)
        assert lengths.tolist() == (count or model.encoder.config.input_spec.frames_of_samples)(samples).tolist()
        alone, _ = encoder(waveforms[1, :5000], layer=layer)
        torch.testing.assert_close(features[1, : lengths[1]], alone[0], atol=1e-5, rtol=1e-5)
        assert not features[1, lengths[1] :].any() and features.shape[2] == encoder.output_dim
    features.square().sum().backward()
    assert encoder.encoder.frontend.projection.weight.grad.any()
    assert encoder(waveforms[2, :50])[1].tolist() == [0]


@pytest.mark.parametrize("frontend", ["fbank", "waveform"])
def test_gradients_reach_the_waveform(tmp_path, frontend, device):
    model = tones.untrained(frontend=frontend, feature_grad_mult=1.0)
    encoder = zipssl.load_encoder(tones.save(model, tmp_path / "m.pt")).to(device)
    torch.manual_seed(0)
    waveforms, samples = (0.1 * torch.randn(2, 3920)).requires_grad_(), torch.tensor([3920, 1500])
    weights = torch.randn(encoder.output_dim, device=device)

    def score(waveforms):
        return (encoder(waveforms, samples)[0] @ weights).sum()

    (gradient,) = torch.autograd.grad(score(waveforms), waveforms)
    assert gradient[0].all() and not gradient[1, 1500:].any()
    step = 1e-3 * gradient / gradient.norm()
    slope = (score(waveforms + step) - score(waveforms - step)).item() / 2e-3
    assert slope == pytest.approx(gradient.norm().item(), rel=0.02)


def test_an_encoder_from_k2ssls_weights_gives_k2ssls_output(shared, tmp_path):
    stored = np.load(shared / "method/vectors/zipformer_ssl.npz")
    state = {name.removeprefix("sd/"): torch.from_numpy(stored[name]) for name in stored if name.startswith("sd/")}
    torch.save({"model": state, "exp_dir": tmp_path}, tmp_path / "epoch-1.pt")
    features, lengths = zipssl.load_encoder(tmp_path / "epoch-1.pt")(torch.from_numpy(stored["wav"]))
    np.testing.assert_allclose(features.detach(), stored["out"], atol=1e-4, rtol=1e-4)
    assert lengths.tolist() == [37, 37]
    with pytest.raises(UserError, match="train --init"):
        zipssl.load_recognizer(tmp_path / "epoch-1.pt")


def test_a_recognizer_takes_files_arrays_and_tensors(checkpoint, tmp_path):
    recognizer = zipssl.load_recognizer(str(checkpoint), decoding_method="prefix_beam_search", beam_size=2)
    samples, fast = tones.speak("cab ba")[0], tones.speak("cab ba", 48000)[0]
    soundfile.write(tmp_path / "a.wav", samples, 16000)
    same = [tmp_path / "a.wav", str(tmp_path / "a.wav"), samples, samples.astype(float), torch.tensor(samples)[None]]
    same += [(samples * 32768).astype(np.int16), np.stack([samples, samples], axis=1), torch.tensor(samples).bfloat16()]
    assert {recognizer.transcribe(audio) for audio in same} == {recognizer.transcribe(fast, 48000)} == {"cab ba"}
    assert [word.word for word in recognizer.recognize(samples).words] == ["cab", "ba"]
    assert recognizer.transcribe(samples[:0]) == recognizer.transcribe(np.zeros(16000 * 40)) == ""


def test_bad_arguments_name_their_fault(checkpoint):
    encoder, recognizer = zipssl.load_encoder(checkpoint), zipssl.load_recognizer(checkpoint)
    mistakes = {
        "no layer 2": lambda: encoder(torch.zeros(1, 800), layer=2),
        "not a batch of waveforms": lambda: encoder(torch.zeros(1, 1, 800)),
        "do not fit": lambda: encoder(torch.zeros(2, 800), torch.tensor([800, 801])),
        "NaN": lambda: recognizer.transcribe(np.full(800, np.nan)),
        "not one recording": lambda: recognizer.transcribe(["a.wav", "b.wav"]),
        "no method 'beam'": lambda: zipssl.load_recognizer(checkpoint, decoding_method="beam"),
        "no checkpoint": lambda: zipssl.load_encoder(checkpoint.with_name("absent.pt")),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()
