import pytest
import torch
from torch import nn

from scripts.benchmarks.counting.tally import Counting
from zipssl.optim.build import build_optimizer
from zipssl.optim.flat import FlatParameters
from zipssl.optim.newton_schulz import orthogonalise
from zipssl.optim.rubik import _POLAR_EXPRESS, MAX_SIZE
from zipssl.optim.schedules import rubik_factor


def rubik(tensors, **options):
    parameters = {name: nn.Parameter(tensor.clone()) for name, tensor in tensors.items()}
    flat = FlatParameters({"all": list(parameters.items())})
    return parameters, flat, build_optimizer("rubik", flat.groups["all"], **options)


def rms(tensor):
    return tensor.detach().square().mean().sqrt().item()


def random_tensors(seed=0, **shapes):
    torch.manual_seed(seed)
    return {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_it_follows_icefall(vectors, device, dtype, tolerance):
    arrays = vectors("rubik", device)
    parameters, _, optimizer = rubik({key[5:]: arrays[key] for key in arrays if key.startswith("init/")}, dtype=dtype)
    for step, lr in enumerate(arrays["lr"].tolist()):
        for name, parameter in parameters.items():
            parameter.grad.copy_(arrays[f"grad/{name}"][step])
        optimizer.step(lr)
        wanted = {name: arrays[f"param/{name}"][step] for name in parameters}
        torch.testing.assert_close(parameters, wanted, atol=tolerance, rtol=0)


def test_the_schedule_falls_to_a_fortieth_and_stays_there():
    assert [rubik_factor(p) for p in (0, 1 / 3, 0.5, 1, 2)] == pytest.approx([1, 0.715625, 0.5125, 0.025, 0.025])


@pytest.mark.parametrize("share_grams", [False, True])
@pytest.mark.parametrize("rows", [48, 300])
@pytest.mark.parametrize("decades", [1, 4, 8])
def test_the_iteration_keeps_its_precision_on_ill_conditioned_matrices(decades, rows, share_grams):
    torch.manual_seed(decades)
    left, _, right = torch.linalg.svd(torch.randn(2, rows, 400, dtype=torch.float64), full_matrices=False)
    values = torch.logspace(0, -decades, rows, dtype=torch.float64)
    values /= 1.01 * values.norm()
    found = orthogonalise((left * values @ right).float(), _POLAR_EXPRESS, share_grams)
    for a, b, c in _POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    wanted = left * values @ right
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize("seed", range(3))
def test_a_tensors_steps_depend_neither_on_its_batch_nor_on_its_gradients_scale(seed):
    tensors = random_tensors(seed, a=(7, 50), bias=(300,), b=(50, 7), c=(7, 50), square=(9, 9), scalar=(), d=(5, 10, 7))
    together, _, optimizer = rubik(tensors)
    alone = {name: rubik({name: tensor}) for name, tensor in tensors.items()}
    for _ in range(5):
        for name, (own, _, own_optimizer) in alone.items():
            own[name].grad.copy_(100 * together[name].grad.normal_())
            own_optimizer.step(0.1)
        optimizer.step(0.1)
    torch.testing.assert_close(together, {name: own[name] for name, (own, _, _) in alone.items()}, atol=1e-5, rtol=0)


@pytest.mark.parametrize("takes_over", [False, True])
def test_sizes_are_bounded_but_trained_and_frozen_ones_are_kept(takes_over):
    tensors = random_tensors(usual=(20, 30), large=(20, 30), frozen=(20, 30))
    tensors["large"] *= 10
    parameters, _, optimizer = rubik(tensors, takes_over=takes_over)
    for _ in range(300):
        for name in ("usual", "large"):  # Noise, and a faint but steady wish to grow.
            noise, weight = parameters[name].grad.normal_(), parameters[name].detach()
            noise -= weight * ((noise * weight).sum() + 1e-3) / weight.square().sum()
        optimizer.step(0.2)
    usual, large = rms(parameters["usual"]), rms(parameters["large"])
    assert MAX_SIZE / 2 < usual < MAX_SIZE
    assert large / usual == pytest.approx(1 / MAX_SIZE if takes_over else 1, rel=0.2)
    assert torch.equal(parameters["frozen"], tensors["frozen"])


def test_it_never_waits_and_more_tensors_of_a_shape_need_no_more_kernels():
    def tally(copies):
        shapes = [(8, 16), (16, 8), (8, 1, 5), (8,), ()] * copies
        tensors = {str(index): torch.empty(shape, device="meta") for index, shape in enumerate(shapes)}
        _, _, optimizer = rubik(tensors, dtype=torch.bfloat16)
        with Counting(pytest.fail) as counting:
            optimizer.grad_norm()
            optimizer.step(0.02)
        return counting.tally

    few, many = tally(2), tally(9)
    assert few.syncs == 0 and few.kernels == many.kernels
