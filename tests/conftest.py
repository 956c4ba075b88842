import os
from pathlib import Path

import pytest

# Tests run side by side, and start several processes each.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_make_parametrize_id(val, argname):
    """gzip and zip store the time in their bytes, and xdist refuses to run if its workers' test ids differ."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def shared():
    """Reference vectors and real speech, which are not the project's to ship."""
    folder = Path(os.environ.get("ZIPSSL_SHARED") or Path(__file__).resolve().parents[2] / "shared")
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is absent")
    return folder


@pytest.fixture(scope="session")
def vectors(shared):
    import numpy as np
    import torch

    def load(name, device="cpu"):
        with np.load(shared / "method/vectors" / f"{name}.npz") as arrays:
            return {key: torch.from_numpy(arrays[key]).to(device) for key in arrays}

    return load


@pytest.fixture(scope="session")
def tunes(tmp_path_factory):
    from tests.train.kit import make_corpus

    return make_corpus(tmp_path_factory.mktemp("tunes"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """`pytest -m cuda` selects the cases that need a GPU. They run without TF32, so that fp32 means fp32."""
    import torch

    from zipssl.devices import without_tf32

    if request.param == "cuda" and not torch.cuda.device_count():
        pytest.skip("there is no GPU")
    with without_tf32():
        yield request.param
