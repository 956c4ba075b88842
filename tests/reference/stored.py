"""Reading what `record.py` computed with the authors' code, and the inputs that are too large to store."""

import json
import math
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).resolve().parent
OPTIMIZER_STEPS, STEPS_BETWEEN_RECORDS = 220, 20


def load(name, device="cpu"):
    """Tensors by key. A key that ends in `/` holds a tensor for each of the model's weights, by k2SSL's names."""
    with np.load(FOLDER / f"{name}.npz") as file:
        shapes = json.loads(str(file["shapes"])) if "shapes" in file else {}
        tensors = {key: torch.from_numpy(file[key]).to(device) for key in file if key != "shapes"}
    for key in [key for key in tensors if key.endswith("/")]:
        pieces = tensors[key].split([math.prod(shape) for shape in shapes.values()])
        tensors[key] = {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
    return tensors


def assert_same_gradients(model, expected):
    """Each weight's gradient is judged against its own size, so that a small one cannot hide."""
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert found.keys() >= {name for name, grad in expected.items() if grad.any()}
    for name, grad in found.items():
        error = (grad - expected[name]).norm() / expected[name].norm().clamp(min=1e-12)
        assert error < 1e-3, f"the gradient of {name} is off by {error:.1e}"


def optimizer_problem():
    """First values, and a function from a step and the values to their gradients.

    There are tensors at both limits of size, a scalar that meets its bound, and spikes that must be clipped.
    """
    rng = np.random.RandomState(0)  # numpy never changes this generator's stream

    def normal(*shape):
        return torch.tensor(rng.standard_normal(shape), dtype=torch.float32)

    values = {
        "matrix": 0.1 * normal(20, 15),
        "twin": 0.5 * normal(20, 15),
        "kernel": normal(3, 1, 5),
        "zeros": torch.zeros(6),
        "growing": 2.5 * normal(8).sign(),
        "scalar": torch.tensor(1.0),
        "bounded": torch.tensor(9.8),
    }
    targets = {name: normal(*value.shape) for name, value in values.items()}
    targets |= {"growing": 4 * values["growing"], "bounded": torch.tensor(20.0)}

    def gradients(step, current):
        spike = 50 if step % 37 == 15 else 1
        return {
            name: spike * (current[name].detach().cpu() - target + normal(*target.shape))
            for name, target in targets.items()
        }

    return values, gradients
