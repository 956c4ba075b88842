"""What a GPU needs of the tasks, checked on the meta device: its tensors hold no values, so any read of one raises."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from scripts.benchmarks.counting.meta_device import like_a_gpu
from tests.data.test_augmentation import GPU_PATH, make_clips
from tests.data.test_datasets import everything, finetuning, pretraining
from zipssl.devices import upload
from zipssl.models.regularisers import Regularisation
from zipssl.train.task import StepContext

aten = torch.ops.aten
META = torch.device("meta")
HEADS = "--enable-musan 1 --use-transducer 1 --use-ctc 1 --use-attention-decoder 1 --attention-decoder-num-heads 1"


class NoLiterals(TorchFunctionMode):
    """These copy from the host and wait, out of a dispatch mode's sight."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) or result.is_cpu
        return result


class NoWaits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.product_sides = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if function is aten._to_copy.default and args[0].is_cpu and kwargs.get("device") == META:
            assert kwargs.get("non_blocking")
        elif any(each.is_meta for each in tensors):
            assert all(each.is_meta or each.ndim == 0 for each in tensors), f"{function} takes a host tensor"
            if function.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
                self.product_sides |= {side for each in tensors[-2:] for side in each.shape[-2:]}
        return function(*args, **kwargs)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return make_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture
def meta():
    with like_a_gpu():
        yield


def run_on_meta(task, model):
    arrays = task.datasets["train"].load(everything(task)).arrays
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    tensors |= {name: upload(tensor, META) for name, tensor in tensors.items() if not name.endswith("_lengths")}
    model.to(META)
    with NoLiterals(), NoWaits() as watch:
        sums = task.losses(model, tensors, StepContext(Regularisation(0.0, 1)))
        sums["loss"].backward()
    assert all(sums[name].is_meta for name in task.sum_names)
    return watch


@pytest.mark.parametrize("path", ["", GPU_PATH, "--frontend waveform"])
@pytest.mark.parametrize(("build", "flags"), [(pretraining, ""), (finetuning, HEADS)])
def test_a_task_never_waits_for_the_device(clips, meta, build, flags, path):
    task = build(clips, f"{flags} {path} --frequency-masks 2")
    model = task.build_model()
    run_on_meta(task, model)
    assert all(weight.grad.is_meta for name, weight in model.named_parameters() if not name.startswith("encoder."))


@pytest.mark.parametrize(("build", "flags"), [(pretraining, ""), (finetuning, HEADS)])
def test_every_side_of_the_heads_products_is_a_multiple_of_8(clips, meta, monkeypatch, build, flags):
    task = build(clips, f"{flags} --frontend waveform")
    model = task.build_model()
    encode = model.encoder.forward

    def encode_unseen(*args, **kwargs):
        with _disable_current_modes():
            encoded = encode(*args, **kwargs)
        return encoded._replace(frames=encoded.frames.detach().requires_grad_(), feature_penalty=None)

    monkeypatch.setattr(model.encoder, "forward", encode_unseen)
    sides = run_on_meta(task, model).product_sides
    assert sides and not any(side % 8 for side in sides), sides
