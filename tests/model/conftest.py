import os

import numpy as np
import pytest
import torch

from zipcore.pretrained import load_speech_encoder

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for `repeatable`; it is read when cuBLAS starts


@pytest.fixture
def repeatable(device):
    """On a GPU some backward passes add in no fixed order, unless they are asked to."""
    torch.use_deterministic_algorithms(device == "cuda")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def vectors(shared):
    def load(name, device="cpu"):
        with np.load(shared / "method/vectors" / f"{name}.npz") as arrays:
            return {key: torch.from_numpy(arrays[key]).to(device) for key in arrays}

    return load


@pytest.fixture(scope="session")
def ssl_vectors(vectors):
    return vectors("zipformer_ssl")


@pytest.fixture(scope="session")
def reference_state(ssl_vectors):
    return {key.removeprefix("sd/"): tensor for key, tensor in ssl_vectors.items() if key.startswith("sd/")}


@pytest.fixture
def reference_encoder(reference_state, tmp_path):
    torch.save({"model": reference_state}, tmp_path / "k2ssl.pt")
    return load_speech_encoder(tmp_path / "k2ssl.pt").requires_grad_(False)
