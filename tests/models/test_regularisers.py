"""What the reference vectors leave out: the random draws, and awkward inputs to the gradient rules."""

import pytest
import torch

from zipssl.models.regularisers import Balancer, Regularisation, Whiten
from zipssl.models.zipformer.draws import RandomDraws, layer_skip_schedule

NOW = Regularisation(clock=0, seed=0)


def random_draws(clock, batch_size, device, seed=0):
    return RandomDraws(Regularisation(clock, seed), batch_size, torch.device(device), torch.float32)


@pytest.mark.parametrize(
    ("clock", "attention", "feed_forward", "hidden"), [(0, 0.2, 0.1, 0.3), (2000, 0.125, 0.055, 0.28), (1e6, 0, 0, 0.1)]
)
def test_branches_are_dropped_at_the_published_rates(clock, attention, feed_forward, hidden, device):
    valid = torch.ones(4000, 1, 1, dtype=torch.bool, device=device)
    (draws,) = random_draws(clock, 4000, device).layers(valid, 2, [6, 8, 10], layer_skips=[0.25])
    dropped = {name: 0 if each.keep is None else 1 - each.keep.float().mean().item() for name, each in draws.items()}
    expected = dict.fromkeys(draws, 0) | {"bypass": 0.25, "feed_forward2": feed_forward, "feed_forward3": feed_forward}
    for name in ("nonlin_attention", "self_attn1", "self_attn2", "conv_module1", "conv_module2"):
        expected[name] = attention
    assert dropped == pytest.approx(expected, abs=0.02)
    scale = draws["feed_forward2"].hidden_scale
    assert ((scale == 0).float().mean().item(), scale.mean().item()) == pytest.approx((hidden, 1), abs=0.01)


def test_a_layer_settles_within_its_own_window():
    schedule = layer_skip_schedule(stack=1, num_stacks=3, layer=1, num_layers=2, downsampling=4)
    rates = [Regularisation(clock, 0).value(schedule) for clock in (0, 2500, 2750, 3000, 1e6)]
    assert rates == pytest.approx([0.5, 0.5, 0.285, 0.07, 0.07])


def test_channel_bands_are_nested_and_shared_by_the_stacks(device):
    draws = random_draws(0, 20000, device)
    narrow, wide = draws.channel_mask(6, 2)[:, 0], draws.channel_mask(9, 4)[:, 0]
    assert narrow.mean(dim=0).tolist() == pytest.approx([1, 1, 0.875, 0.875, 0.766, 0.766], abs=0.01)
    assert (narrow[:, 4] <= narrow[:, 2]).all()
    assert torch.equal(narrow[:, [2, 4]], wide[:, [5, 6]])


@pytest.mark.parametrize(("num_frames", "width"), [(5, 200), (200, 6)])
def test_whiten_follows_the_gradient_of_its_metric(num_frames, width, device):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 1, num_frames, width, dtype=torch.float64).to(device)
    centred = (x.requires_grad_() - x.mean(dim=1))[0]
    covariance = centred.T @ centred
    (direction,) = torch.autograd.grad(covariance.square().sum() / covariance.trace().square(), x)
    expected = grad + 0.01 * direction * grad.norm() / direction.norm()
    torch.testing.assert_close(Whiten(1.0).adjust(x.detach(), grad, None, NOW), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", [Balancer(0.3, 0.7), Whiten(1.0)])
def test_constant_channels_get_only_a_small_push(rule, dtype, device):
    """All the masked frames of an utterance are equal, so this is ordinary input."""
    x = torch.tensor([0.0, 1e-4, -0.3, 7.1, 900.0], dtype=dtype, device=device).expand(3, 50, 5).contiguous()
    grad = torch.ones_like(x)
    assert (rule.adjust(x, grad, None, NOW) - grad).abs().max() < 0.1


@pytest.mark.parametrize("rule", [Balancer(0.45, 0.55, 2.0, 4.0), Whiten(1.0, groups=2)])
def test_gradient_rules_ignore_padding(rule, device):
    torch.manual_seed(0)
    x, grad = (torch.randn(2, 1, 30, 8) + torch.randn(8)).to(device)
    valid = (torch.arange(30, device=device) < 20)[None, :, None]
    alone = rule.adjust(x[:, :20], grad[:, :20].clone(), None, NOW)
    padded = rule.adjust(x + 50 * ~valid, grad * valid, valid, NOW)
    assert not torch.allclose(alone, grad[:, :20])
    torch.testing.assert_close(padded, torch.nn.functional.pad(alone, (0, 0, 0, 10)))
