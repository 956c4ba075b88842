import numpy as np
import pytest
import torch

from zipcore.pretrained import load_speech_encoder


@pytest.fixture(scope="session")
def vectors(shared):
    def load(name):
        with np.load(shared / "method/vectors" / f"{name}.npz") as arrays:
            return {key: torch.from_numpy(arrays[key]) for key in arrays}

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
