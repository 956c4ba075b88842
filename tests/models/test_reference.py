"""The encoder and its regularisers against the authors' code. Tests that take `vectors` need ../shared."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests.reference import stored
from zipssl.models.frontends.waveform import WaveformFrontend
from zipssl.models.pretrained import read_encoder
from zipssl.models.regularisers import Balancer, Limit, Regularisation, ScorePenalty, Whiten
from zipssl.models.zipformer.config import PRESETS
from zipssl.models.zipformer.k2ssl import rename, split_state
from zipssl.models.zipformer.layer import encode_positions
from zipssl.models.zipformer.model import Zipformer

NOW = Regularisation(clock=0, seed=0)
NUM_FRAMES = 37


@pytest.fixture
def encoder(reference_encoder, device):
    return reference_encoder.to(device)


@pytest.fixture
def arrays(vectors, device):
    return vectors("zipformer_ssl", device)


def assert_matches(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, check_dtype=False)


def lengths_of(batch):
    return torch.full((len(batch),), batch.shape[1], device=batch.device)


def logits_of(frames, state):
    return functional.linear(frames, state["sd/final_proj.weight"], state["sd/final_proj.bias"]) / 0.1


@pytest.mark.parametrize("fast", [False, True])
def test_layers_give_the_outputs_and_gradients_of_the_zipformer_package(fast, device, tmp_path):
    """The reference took each utterance alone. Ours takes them in one batch."""
    arrays = stored.load("k2ssl", device)
    torch.save({"model": arrays["weights/"]}, tmp_path / "k2ssl.pt")
    encoder = read_encoder(tmp_path / "k2ssl.pt").build().to(device)
    encoder.fast_path = fast
    inputs, lengths = arrays["encoder/inputs"].requires_grad_(), arrays["encoder/lengths"]

    for name, layer in {"first_layer": 1, "outputs": None}.items():
        frames, output_lengths = encoder.run_stacks(inputs, lengths, layer=layer)
        is_valid = torch.arange(frames.shape[1], device=device) < output_lengths[:, None]
        assert_matches(frames * is_valid[:, :, None], arrays[f"encoder/{name}"])
    frames.backward(arrays["encoder/output_grads"])
    assert_matches(inputs.grad, arrays["encoder/input_grads"])
    stored.assert_same_gradients(encoder, split_state(arrays["encoder/grads/"])[0])


def test_every_module_of_the_plain_path(encoder, arrays, device):
    seen = {}
    encoder.fast_path = False
    layer = dict(encoder.stacks[0].layers[0].named_children())
    watched = {f"layer0/{name}": module for name, module in layer.items() if f"layer0/{name}" in arrays}
    watched |= {f"stack{index}": stack for index, stack in enumerate(encoder.stacks)}
    watched |= {"layer0/attn_weights": layer["self_attn_weights"], "stack2_downsampled": encoder.stacks[2].downsample}
    for name, module in watched.items():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    encoder(arrays["wav"], lengths_of(arrays["wav"]))

    assert set(seen) == {key for key in arrays if key.startswith(("layer0/", "stack"))}
    for name, output in seen.items():
        theirs = arrays[name]
        ours = output[0] if isinstance(output, tuple) else output
        assert_matches(ours[tuple(map(slice, theirs.shape))], theirs)  # Ours runs on to a multiple of 8 frames.
    assert_matches(encode_positions(NUM_FRAMES, 12, torch.device(device)), arrays["pos_emb"])


@pytest.mark.parametrize("fast", [False, True])
def test_outputs(encoder, arrays, fast):
    wav = arrays["wav"]
    encoder.fast_path = fast
    assert_matches(encoder.frontend.convolve(wav[:, :, None], lengths_of(wav), fast), arrays["conv_out"])
    assert_matches(encoder(wav, lengths_of(wav), layer=0).frames, arrays["encoder_in"])
    for stack, last_layer in enumerate((1, 3, 4, 5, 6)):
        assert_matches(encoder(wav, lengths_of(wav), layer=last_layer).frames, arrays[f"stack{stack}"])
    frames = encoder(wav, lengths_of(wav)).frames
    assert_matches(frames, arrays["out"])
    assert_matches(logits_of(frames, arrays), arrays["logits"])


@pytest.mark.parametrize("fast", [False, True])
def test_a_short_utterance_in_a_padded_batch(encoder, arrays, fast, device):
    encoder.fast_path = fast
    short = int(arrays["short/length"])
    frames, _ = encoder.run_stacks(arrays["encoder_in"], torch.tensor([NUM_FRAMES, short], device=device))
    assert_matches(frames[1, :short], arrays["short/out"])


@pytest.mark.parametrize("fast", [False, True])
def test_layer_norm_convolutions(vectors, fast, device):
    arrays = vectors("zipformer_variants", device)
    config = replace(
        PRESETS["tiny"], frontend="waveform", extractor_dim=10, extractor_mode="layer_norm", conv_bias=True
    )
    frontend = WaveformFrontend(config, config.input_dim).to(device)
    state = {
        rename(key.replace("ln/sd/", "feature_extractor.")).removeprefix("frontend."): tensor
        for key, tensor in arrays.items()
        if key.startswith("ln/sd/")
    }
    assert not frontend.load_state_dict(state, strict=False).unexpected_keys
    wav = arrays["ln/wav"]
    assert_matches(frontend.convolve(wav[:, :, None], lengths_of(wav), fast), arrays["ln/out"])


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        ("balancer_a", Balancer(0.3, 0.7, 0.2, 4.0)),
        ("balancer_b", Balancer(0.1, 1.0, 0.5, 10.0)),
        ("whiten_a", Whiten(4.0, 0.01)),
        ("whiten_b", Whiten(3.0, 0.025, groups=2)),
        ("whiten_c", Whiten(4.0, 0.01)),
        ("limit", Limit(0.2, 1.0)),
        ("penalty", ScorePenalty()),
    ],
)
def test_gradient_rules(vectors, case, rule, device):
    arrays = vectors("regularisers", device)
    x, grad, expected = (arrays[f"{case}/{name}"] for name in ("x", "grad_out", "grad_in"))
    if case == "balancer_b":
        x, grad, expected = x.mT, grad.mT, expected.mT
    torch.testing.assert_close(rule.adjust(x, grad.clone(), None, NOW) - grad, expected - grad, atol=1e-6, rtol=1e-4)
    if isinstance(rule, Whiten):
        assert_matches(rule._measure(x, None)[2], arrays[f"{case}/metric"])


@pytest.mark.parametrize(("name", "documented", "dead"), [("base", 94_561_917, 7_041), ("large", 305_938_464, 13_825)])
def test_parameter_count(name, documented, dead):
    """We drop each layer's own bypass_scale, which nothing reads, and the bias of a downsampling by 1."""
    config = replace(PRESETS[name], frontend="waveform")
    with torch.device("meta"):
        encoder = Zipformer(config)
    final_proj = (config.output_dim + 1) * 504
    assert sum(parameter.numel() for parameter in encoder.parameters()) + final_proj == documented - dead
