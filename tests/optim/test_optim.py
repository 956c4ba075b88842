import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.reference import stored
from zipssl.optim.build import build_optimizer
from zipssl.optim.flat import FlatParameters
from zipssl.optim.muon import Muon
from zipssl.optim.rubik import Rubik
from zipssl.optim.schedules import eden_factor


def flatten(named_parameters, name="scaled-adam"):
    flat = FlatParameters({"all": list(named_parameters)})
    return flat, build_optimizer(name, flat.groups["all"])


def test_scaled_adam_and_eden_follow_the_zipformer_package(device):
    expected, (values, gradients) = stored.load("scaled_adam", device), stored.optimizer_problem()
    parameters = {name: nn.Parameter(value.to(device)) for name, value in values.items()}
    _, optimizer = flatten(parameters.items())
    num_clipped = 0
    for step in range(stored.OPTIMIZER_STEPS):
        for name, grad in gradients(step, parameters).items():
            parameters[name].grad.copy_(grad)
        lr = 0.045 * eden_factor((step + 1) / 75, step // 50 / 3.5, (step + 1) / 20, 0.1)
        assert lr == pytest.approx(expected["lr"][step].item(), rel=1e-6)
        optimizer.step(lr)
        num_clipped += optimizer.clip_factor < 1
        if (step + 1) % stored.STEPS_BETWEEN_RECORDS == 0:
            wanted = {name: expected[name][step // stored.STEPS_BETWEEN_RECORDS] for name in parameters}
            torch.testing.assert_close(parameters, wanted, atol=1e-7, rtol=1e-4)
    assert num_clipped >= 6 and parameters["bounded"] == 10


def test_scaled_adam_and_eden_follow_icefall(vectors, device):
    arrays = vectors("scaled_adam", device)
    parameters = {key[5:]: nn.Parameter(value) for key, value in arrays.items() if key.startswith("init/")}
    flat, optimizer = flatten(parameters.items())
    rates, clips, path = [], [], {name: [] for name in parameters}
    for step in range(260):
        flat.grads.zero_()
        for name in parameters.keys() - {"frozen"}:
            parameters[name].grad.copy_(arrays[f"grad/{name}"][step])
        rates.append(0.045 * eden_factor((step + 1) / 75, step // 50 / 3.5, (step + 1) / 20, 0.1))
        optimizer.step(rates[-1])
        clips.append(optimizer.clip_factor)
        for name, parameter in parameters.items():
            path[name].append(parameter.detach().clone())
    assert rates == pytest.approx(arrays["lr"].tolist(), rel=1e-6)
    assert clips == pytest.approx(arrays["clip"].tolist(), abs=1e-4)
    for name, values in path.items():
        torch.testing.assert_close(torch.stack(values), arrays[f"param/{name}"], atol=1e-4, rtol=1e-4)


def network(device="cpu"):
    torch.manual_seed(0)
    return nn.ModuleDict({"layers": nn.Sequential(nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 1))}).to(device)


def train(model, flat, optimizer, steps):
    inputs = torch.randn(32, 20, generator=torch.Generator().manual_seed(1)).to(flat.values.device)
    for _ in range(steps):
        flat.grads.zero_()
        loss = (model["layers"](inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        optimizer.step(0.1 if isinstance(optimizer, Rubik) else 0.01)
    return loss.item()


@pytest.mark.parametrize("name", ["scaled-adam", "rubik", "adamw", "muon"])
def test_each_optimiser_learns_and_resumes_exactly(name, device):
    whole = network(device)
    flat, optimizer = flatten(whole.named_parameters(), name)
    first_loss = train(whole, flat, optimizer, 1)
    train(whole, flat, optimizer, 12)

    resumed = network(device)
    resumed_flat, resumed_optimizer = flatten(resumed.named_parameters(), name)
    resumed.load_state_dict(whole.state_dict())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert train(whole, flat, optimizer, 30) < first_loss / 2
    train(resumed, resumed_flat, resumed_optimizer, 30)
    assert torch.equal(flat.values, resumed_flat.values)


def test_muon_multiplies_in_fp32_on_a_cpu():
    model = network()
    flat, optimizer = flatten(model.named_parameters(), "muon")
    train(model, flat, optimizer, 1)
    dtypes = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                dtypes.add(args[0].dtype)
            return function(*args, **kwargs or {})

    with Products():
        optimizer.step(0.01)
    assert dtypes == {torch.float32}


def test_muon_takes_torchs_steps_to_the_bit_and_goes_on_from_its_state(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(shape, device=device)) for shape in [(24, 40), (40, 24), (16, 16)]]
    theirs = copy.deepcopy(ours)
    reference = torch.optim.Muon(theirs, 0.013, weight_decay=0.0, adjust_lr_fn="match_rms_adamw")
    optimizer = Muon(ours)
    optimizer.param_groups[0]["lr"] = 0.013
    for step in range(6):
        if step == 3:
            optimizer = Muon(ours)
            optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
        for our, their in zip(ours, theirs, strict=True):
            our.grad = their.grad = torch.randn_like(our)
        optimizer.step()
        reference.step()
        assert all(map(torch.equal, ours, theirs))
