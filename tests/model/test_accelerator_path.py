"""What a GPU needs of the model, checked without one."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.model.helpers import random_batch, small_encoder
from tests.model.test_fast_path import run
from zipcore.zipformer.fast.pointwise import compiled_pointwise
from zipcore.zipformer.regularisers import Regularisation


class HostGenerator(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


@pytest.mark.parametrize("frontend", ["fbank", "waveform"])
def test_a_micro_batch_never_reads_from_the_device(frontend, monkeypatch):
    """Meta tensors hold no values, so anything that would wait for a GPU raises."""
    # That device has neither generators nor autocast.
    monkeypatch.setattr(torch, "Generator", HostGenerator)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _=None: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    encoder = small_encoder(frontend=frontend, dropout_input=0.1, num_encoder_layers=(1, 1, 1))
    inputs, lengths = random_batch(encoder, [9000, 5000])
    encoder.to("meta")
    frames = encoder(inputs.to("meta"), lengths.to("meta"), regularisation=Regularisation(0, 1)).frames
    frames.sum().backward()
    assert encoder.stacks[0].layers[0].norm.bias.grad.is_meta


def test_compiled_steps_agree_and_serve_new_shapes_and_draws(monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    compiled_pointwise.cache_clear()
    encoder, compiled = small_encoder().double(), small_encoder().double()
    compiled.compile_layers()
    counts = []
    for seed, num_samples in enumerate([[12345, 9000, 2500], [7000, 6000], [30000] * 5, [4000] * 9, [20000, 400]]):
        options = {"regularisation": Regularisation(0, seed), "num_samples": num_samples}
        torch.testing.assert_close(run(compiled, True, **options), run(encoder, True, **options))
        counts.append(len(graphs))
    compiled_pointwise.cache_clear()
    assert 0 < counts[1] == counts[-1], counts
