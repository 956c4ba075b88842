"""The compiled path against the plain one. Only a GPU really compiles here; tests/train has that for a CPU."""

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

from tests.models.helpers import random_batch, small_encoder
from zipssl.compiling import compiled
from zipssl.models.registry import FAMILIES
from zipssl.models.regularisers import Regularisation
from zipssl.models.shapes import valid_frames
from zipssl.optim.flat import FlatParameters
from zipssl.train.parity import compare_optimizers

# The stacks' layers have one shape, and so are compiled once.
ONE_SHAPE = {"downsampling_factor": (2, 2), "num_encoder_layers": (1, 2), "encoder_dim": (16, 16)}
ONE_SHAPE |= {"encoder_unmasked_dim": (12, 16), "feedforward_dim": (32, 32), "num_heads": (2, 2)}
ONE_SHAPE |= {"cnn_module_kernel": (5, 5)}
CAUSAL = {"causal": True, "chunk_size": (4, 12, -1), "left_context_frames": (8, -1)}


@pytest.fixture
def compiling_with(monkeypatch):
    def use(compile_function):
        monkeypatch.setattr(torch, "compile", compile_function)

    compiled.cache_clear()
    yield use
    compiled.cache_clear()
    torch._dynamo.reset()


@pytest.fixture
def uncompiled(compiling_with):
    """Each region runs as it is written for the compiler, which takes milliseconds."""
    compiling_with(lambda function, **_: function)


class Pair:
    def __init__(self, device="cpu", dtype=torch.float32, **sizes):
        self.encoder, self.dtype = small_encoder(**sizes).to(device), dtype
        self.flat = FlatParameters({"all": list(self.encoder.named_parameters())})
        self.encoder.compile_layers(self.flat.values, self.flat.grads, dtype)

    def update(self, is_compiled, now, *micro_batches, dtype=None):
        """The last output, and each parameter's gradient."""
        encoder, dtype = self.encoder, dtype or self.dtype
        encoder.fast_path = is_compiled
        self.flat.grads.zero_()
        encoder.weights_changed()
        for num_samples in micro_batches:
            inputs, lengths = random_batch(encoder, num_samples)
            with torch.autocast(inputs.device.type, dtype, enabled=dtype != torch.float32):
                encoded = encoder(inputs, lengths, regularisation=now)
            frames = encoded.frames.float() * valid_frames(encoded.lengths, encoded.frames.shape[1])
            noise = torch.randn(frames.shape, generator=torch.Generator().manual_seed(2))
            (frames * noise.to(frames.device)).sum().backward()
            encoder.backward_finished()
        return {"frames": frames.detach(), **{name: each.grad.clone() for name, each in encoder.named_parameters()}}

    def assert_paths_agree(self, now, *micro_batches):
        found, expected = (self.update(is_compiled, now, *micro_batches) for is_compiled in (True, False))
        for name in expected:
            assert (found[name] - expected[name]).norm() <= 1e-4 * expected[name].norm() + 1e-4, name


@pytest.mark.parametrize(
    "now",
    [None, *(Regularisation(clock, clock) for clock in (0, 1, 3000, 30000)), Regularisation(0, 1, 8.0, True)],
    ids=str,
)
@pytest.mark.parametrize(
    "sizes",
    [{}, {"output_downsampling_factor": 2, "num_heads": (1, 1, 1), "downsampling_factor": (1, 3, 8)}, CAUSAL],
    ids=str,
)
def test_its_forms_equal_the_plain_ones_with_the_same_draws(uncompiled, sizes, now):
    pair = Pair(dropout_input=0.1, **sizes)
    with torch.no_grad():  # so that the score penalty and the limits have something to act on
        pair.encoder.stacks[1].layers[0].self_attn_weights.in_proj.weight *= 4
        pair.encoder.stacks[0].layers[0].norm.log_scale += 1
    pair.assert_paths_agree(now, [12345, 9000, 2500, 0])


@pytest.mark.parametrize("now", [None, Regularisation(0, 0, 50.0)], ids=str)
def test_a_zapformers_forms_equal_the_plain_ones(uncompiled, now):
    pair = Pair(family="zapformer")
    with torch.no_grad():  # so that the penalties have something to act on
        for weight in pair.encoder.stacks[1].layers[0].self_attn.parameters():
            weight *= 4
    pair.assert_paths_agree(now, [12345, 9000, 2500, 0], [8000], [400, 400])


def test_micro_batches_add_up_whichever_path_each_takes(uncompiled):
    """A lone utterance takes the plain one."""
    pair, now = Pair(), Regularisation(0, 3)
    pair.assert_paths_agree(now, [9000, 7000], [8000], [5000] * 3)
    pair.assert_paths_agree(now, [8000], [9000, 7000])


def test_activation_checkpointing_changes_no_gradient(uncompiled):
    pair, now = Pair(), Regularisation(0, 5)
    kept = pair.update(True, now, [12345, 9000])
    pair.encoder.activation_checkpointing = True
    torch.testing.assert_close(pair.update(True, now, [12345, 9000]), kept, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_low_precision_costs_it_about_as_much_as_the_plain_path(uncompiled, family, dtype, device):
    pair, batch = Pair(device, dtype, family=family), [12345, 9000, 2500]
    exact = pair.update(False, None, batch, dtype=torch.float32)

    def errors(is_compiled):
        found = pair.update(is_compiled, None, batch)
        return torch.stack([(found[name] - exact[name]).norm() / (exact[name].norm() + 1e-3) for name in exact])

    assert errors(True).median() < 2 * errors(False).median() and errors(True).quantile(0.9) < 0.1


@pytest.mark.parametrize("variant", [{}, CAUSAL, {"family": "zapformer"}], ids=["non-causal", "causal", "zapformer"])
def test_after_the_first_batch_no_shape_draw_or_clock_compiles_anything(compiling_with, device, variant):
    graphs, compile_really = [], torch.compile

    def backend(graph, inputs, options):
        graphs.append(graph)
        return aot_eager(graph, inputs) if device == "cpu" else torch._inductor.compile(graph, inputs, options)

    compiling_with(lambda function, **options: compile_really(function, backend=backend, **options))
    pair = Pair(device, **ONE_SHAPE, **variant)
    pair.assert_paths_agree(Regularisation(3000, 0, every_rule_fires=True), [52345, 9000, 2500])
    warmed_up = len(graphs)
    for seed, num_samples in enumerate([[7000, 6000], [30000] * 5, [4000] * 17, [20480, 400], [163840, 81920]]):
        pair.assert_paths_agree(Regularisation(10**seed, seed, loss_scale=2.0**seed), num_samples)
    pair.assert_paths_agree(None, [9000, 8000])
    assert len(graphs) == warmed_up > 0
    code = "".join(graph.print_readable(print_output=False) for graph in graphs)
    assert ("zipssl.convolve_frames" if "family" in variant else "zipssl.depthwise") in code
    assert ".gather(" not in code  # whose gradient adds in no fixed order on a GPU


def test_the_fused_optimiser_takes_the_plain_ones_steps(uncompiled):
    assert compare_optimizers(Pair().flat.groups["all"]) is None
