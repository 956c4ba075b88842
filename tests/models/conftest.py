import os

import pytest
import torch

from zipssl.models.pretrained import read_encoder

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for `repeatable`; it is read when cuBLAS starts


@pytest.fixture
def repeatable(device):
    """On a GPU some backward passes add in no fixed order, unless they are asked to."""
    torch.use_deterministic_algorithms(device == "cuda")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def ssl_vectors(vectors):
    return vectors("zipformer_ssl")


@pytest.fixture(scope="session")
def reference_state(ssl_vectors):
    return {key.removeprefix("sd/"): tensor for key, tensor in ssl_vectors.items() if key.startswith("sd/")}


@pytest.fixture
def reference_encoder(reference_state, tmp_path):
    torch.save({"model": reference_state}, tmp_path / "k2ssl.pt")
    return read_encoder(tmp_path / "k2ssl.pt").build().requires_grad_(False)
