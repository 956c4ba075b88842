"""The Zapformer against icefall's, and the promises that are ours."""

from dataclasses import replace

import pytest
import torch

from tests.models.helpers import random_batch, small_encoder
from zipssl.errors import UserError
from zipssl.models.registry import FAMILIES, build_encoder, config_from_dict, config_to_dict
from zipssl.models.regularisers import Regularisation
from zipssl.models.shapes import valid_frames
from zipssl.models.zapformer import penalties
from zipssl.models.zapformer.config import PRESETS, ZapformerConfig
from zipssl.models.zapformer.positions import encode_positions
from zipssl.optim.flat import FlatParameters

REFERENCE = ZapformerConfig(
    num_encoder_layers=(1, 2, 1, 1),
    encoder_dim=(8, 16, 24, 16),
    feedforward_dim=(16, 32, 48, 32),
    cnn_module_kernel=(5, 5, 3, 5),
    num_heads=(2, 2, 2, 2),
    query_head_dim=6,
    value_head_dim=5,
    pos_head_dim=3,
    pos_dim=16,
    residual_dim=12,
    output_downsampling_factor=2,
)


def close(found, wanted, name=""):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4, msg=lambda text: f"{name}: {text}")


def section(arrays, prefix):
    return {key[len(prefix) :].replace("encoders.", "stacks."): arrays[key] for key in arrays if key.startswith(prefix)}


@pytest.fixture
def arrays(vectors, device):
    return vectors("zapformer", device)


@pytest.fixture(params=[False, True], ids=["modules", "fast operators"])
def encoder(request, arrays, device):
    encoder = build_encoder(REFERENCE).to(device)
    missing, unknown = encoder.load_state_dict(section(arrays, "sd/"), strict=False)
    assert not unknown and all(name.startswith(("frontend", "mask_emb")) for name in missing)
    encoder.fast_path = request.param
    return encoder


def encode(encoder, x, lengths=(24,) * 4, now=None, layer=None):
    return encoder.encode(x, torch.tensor(lengths, device=x.device), lambda frames: frames, now, layer)[0]


def gradients(encoder, arrays, now):
    x = arrays["x"].clone().requires_grad_()
    encode(encoder, x, now=now).backward(arrays["grad_out"])
    return {name: each.grad for name, each in [("x", x), *encoder.named_parameters()] if each.grad is not None}


def test_outputs_equal_icefalls(encoder, arrays, device):
    close(encode_positions(24, 16, torch.device(device))[:-1], arrays["phi"])
    close(encode(encoder, arrays["x"]), arrays["out"])
    for stack, layer in enumerate([1, 3, 4, 5]):
        close(encode(encoder, arrays["x"], layer=layer), arrays[f"stack{stack}"].view(4, 24, 12))
    close(encode(encoder, arrays["x"], (24, 13, 5, 0))[1, :7], arrays["short/out"])


def test_gradients_equal_icefalls(encoder, arrays):
    close(gradients(encoder, arrays, None), section(arrays, "plain/"))


def icefalls_correlation(x, valid):
    """Between the batch's even and odd utterances."""
    frames = x[:, : int(valid[0].sum())]
    frames = frames / frames.square().mean(dim=2, keepdim=True).sqrt()
    even, odd = (half.T @ half / len(half) for half in (frames[0::2].flatten(0, 1), frames[1::2].flatten(0, 1)))
    return 2 * ((even * odd).mean() - 0.25).relu()


def test_training_equals_icefalls_but_for_what_ties_a_batch_together(encoder, arrays, monkeypatch):
    monkeypatch.setattr(penalties, "correlation_penalty", icefalls_correlation)
    found = gradients(encoder, arrays, Regularisation(0, 0, loss_scale=100))
    before = {name: grad.clone() for name, grad in found.items()}
    encoder.constrain_grads()
    for name, wanted in section(arrays, "train/").items():
        if name.endswith(".proj.weight"):
            # icefall scales the same term by the gradient at each of the two uses, and we by their sum, which is less.
            ours, theirs = found[name] - before[name], wanted - before[name]
            assert 1 <= (ratio := theirs.norm() / ours.norm()) < 2
            assert (ours * ratio - theirs).norm() < 1e-4 * theirs.norm()
        else:
            close(found[name], wanted, name)
    assert sum(not torch.equal(found[name], before[name]) for name in found) > len(encoder.stacks)


def test_the_correlation_is_icefalls_with_even_and_odd_frames_for_utterances():
    torch.manual_seed(0)
    x, lengths = torch.randn(3, 20, 6) + 2, torch.tensor([20, 14, 1])
    found = penalties.correlation_penalty(x, valid_frames(lengths, 20).float()).flatten()
    wanted = [icefalls_correlation(x[row, :count, None], torch.ones(1, 1)) for row, count in enumerate([20, 14])]
    assert min(wanted) > 0
    close(found, torch.stack([*wanted, torch.tensor(0.0)]))


@pytest.mark.parametrize("seed", range(3))
def test_an_update_has_one_gradient_however_it_is_cut_or_padded(seed):
    encoder = small_encoder("zapformer", output_downsampling_factor=1 + seed % 2)
    flat = FlatParameters({"all": list(encoder.named_parameters())})
    with torch.no_grad():  # so that every penalty acts
        for name, weight in encoder.named_parameters():
            weight *= 6 if "in_proj.weight" in name or "in_norm.scale" in name else 1
    torch.manual_seed(seed)
    inputs, lengths = random_batch(encoder, torch.randint(400, 16000, (6,)).tolist())
    target = torch.randn(6, 50, encoder.config.output_dim)

    def gradient(groups, now):
        flat.grads.zero_()
        for rows in map(torch.tensor, groups):
            frames, counts, _ = encoder(inputs[rows, : lengths[rows].max()], lengths[rows], regularisation=now)
            (frames * target[rows, : frames.shape[1]] * valid_frames(counts, frames.shape[1])).sum().backward()
        encoder.constrain_grads()
        return flat.grads.clone()

    now = Regularisation(0, seed, loss_scale=20)
    whole = gradient([range(6)], now)
    assert (gradient([[4], [0, 5], [1, 2, 3]], replace(now, seed=9)) - whole).norm() < 1e-4 * whole.norm()
    assert (gradient([range(6)], None) - whole).norm() > 0.02 * whole.norm()
    encoder.activation_checkpointing = True
    assert torch.equal(gradient([range(6)], now), whole)


@pytest.mark.parametrize("size", PRESETS)
def test_each_size_is_near_the_zipformers(size):
    with torch.device("meta"):
        ours, theirs = (
            sum(weight.numel() for weight in build_encoder(FAMILIES[family].presets[size]).parameters())
            for family in ("zapformer", "zipformer")
        )
    assert ours == pytest.approx(theirs, rel=0.16 if size == "large" else 0.05)  # `large` is the published model


def test_what_it_cannot_be_is_refused_by_name():
    tiny = PRESETS["tiny"]
    assert tiny.with_flags({"causal": False, "num_heads": (4,)}) == replace(tiny, num_heads=(4, 4, 4))
    for flags, words in [
        ({"causal": True}, "--causal 1"),
        ({"encoder_unmasked_dim": (8,)}, "no setting --encoder-unmasked-dim"),
        ({"encoder_dim": (512,)}, "residual_dim cannot be 128.* at least 256"),
        ({"dropout_input": 0.1}, "dropout_input"),
    ]:
        with pytest.raises(UserError, match=words):
            tiny.with_flags(flags)
    with pytest.raises(UserError, match="design_version"):
        config_from_dict(config_to_dict(tiny) | {"design_version": 2})
