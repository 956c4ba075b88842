"""Faults and spies, patched into a training process before its command starts. The product has no hook for them."""

import atexit
import functools
import importlib
import json
import os
import resource
import signal
import sys
import threading
import time
import zlib
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

import zipssl.pretrain.presets
import zipssl.train.presets
from zipssl import checkpoint
from zipssl.data.augmentation import make_inputs
from zipssl.models.zipformer.compiled.path import CompiledPath
from zipssl.models.zipformer.fast import modules
from zipssl.optim import scaled_adam
from zipssl.train import distributed, fast_path, main
from zipssl.train.checkpointing import CheckpointManager
from zipssl.train.loop import Trainer
from zipssl.train.state import TrainState
from zipssl.train.step import GradAccumulator


def _around(owner, name):
    def patch(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return patch


def _rank():
    return dist.get_rank() if dist.is_initialized() else 0


def _before_updates(action):
    """Call `action(trainer, number)` before each update, counted from 1."""

    @_around(Trainer, "update")
    def _(original, trainer, update, loaded):
        action(trainer, update.after.update)
        return original(trainer, update, loaded)


def spy():
    now = {}
    _before_updates(lambda trainer, number: now.update(update=number))

    def record(kind, **facts):
        with open(f"spy-{_rank()}.jsonl", "a") as file:
            print(json.dumps({"kind": kind, "rank": _rank(), **now, **facts}), file=file)

    @_around(GradAccumulator, "forward_backward")
    def _(original, accumulator, part, batch, step, loss_scale, seed):
        sums, arrays = original(accumulator, part, batch, step, loss_scale, seed), batch.arrays
        # The jitter counts by its draws, since the rounding of a product may depend on the batch's shape.
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items() if not name.startswith("bin_")}
        inputs = make_inputs(tensors, accumulator.task.encoder_config.input_spec).numpy()
        jitter = [arrays[name] for name in arrays if name.startswith("bin_")]
        rows = zip(inputs, arrays["frame_mask"], arrays["input_lengths"], *jitter, strict=True)
        contents = [zlib.crc32(b"".join([row[:size], mask[: size // 2], *draws])) for row, mask, size, *draws in rows]
        frames = float(sums[accumulator.task.sum_names.index("frames")])
        record("dev" if loss_scale is None else "train", cuts=batch.cut_ids, contents=contents, frames=frames)
        return sums

    @_around(TrainState, "step")
    def _(original, state, *rates):
        if _rank() == 0 and not Path("gradient.pt").exists():
            torch.save(state.flat.grads.clone(), "gradient.pt")
        return original(state, *rates)

    @_around(dist, "all_reduce")
    def _(original, tensor):
        record("all_reduce", size=tensor.numel())
        return original(tensor)


def not_finite(updates, rank, where="output", until_rollbacks=1):
    """One module gives NaN going forward, or back, in these updates."""
    active = []

    def spoil(_module, _inputs, output):
        if active[-1] and where == "gradient" and output.requires_grad:
            output.register_hook(lambda grad: grad * torch.inf)
        return output * torch.nan if active[-1] and where == "output" else output

    def arm(trainer, number):
        if not active:
            trainer.state.model.encoder.stacks[1].register_forward_hook(spoil)
        active.append(number in updates and _rank() == rank and len(trainer.run.progress.rollbacks) < until_rollbacks)

    _before_updates(arm)


def wreck_weights(at_update):
    """The model forgets what it has learnt, and learns no more, until the run rolls back."""

    def wreck(trainer, number):
        if number >= at_update and not trainer.run.progress.rollbacks:
            for name, weight in trainer.state.model.named_parameters():
                if not name.startswith("encoder."):
                    weight.data.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(number)))

    _before_updates(wreck)


def worse_validation(from_update):
    @_around(Trainer, "_validate")
    def _(original, trainer, **options):
        figures = original(trainer, **options)
        return figures | {
            "valid_loss": figures["valid_loss"] + 10 * (trainer.run.progress.position.update >= from_update)
        }


def small_memory(limit_s, rank):
    """Fails late in the backward pass, when part of the gradient has been written."""

    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    @_around(GradAccumulator, "forward_backward")
    def _(original, accumulator, part, batch, *rest):
        if _rank() != rank or batch.arrays["frame_mask"].size / 50 <= limit_s:
            return original(accumulator, part, batch, *rest)
        handle = accumulator.model.encoder.mask_emb.register_hook(run_out)
        try:
            return original(accumulator, part, batch, *rest)
        finally:
            handle.remove()


def signal_at(update, number, rank=0, whom="launcher"):
    launcher = os.getpid()

    def send(_trainer, reached):
        if reached == update and _rank() == rank:
            os.kill({"launcher": launcher, "group": -launcher, "self": os.getpid()}[whom], number)
            time.sleep(0.3)  # for the launcher to pass it on

    _before_updates(send)


def pause_at(update, until_path):
    def pause(_trainer, reached):
        while reached == update and not Path(until_path).exists():
            time.sleep(0.01)

    _before_updates(pause)


def die_while_saving(update):
    @_around(checkpoint.torch, "save")
    def _(original, content, file):
        original(content, file)
        if content["update"] == update:
            file.truncate(file.tell() // 2)
            os.kill(0, signal.SIGKILL)


def full_disk(from_update):
    def fill(trainer, number):
        if number == from_update:
            trainer.checkpoints.flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    _before_updates(fill)


def slow_disk(update, until_update):
    """That update's checkpoint cannot be written before the later update starts, and then takes a while."""
    reached = threading.Event()
    _before_updates(lambda _, number: number == until_update and reached.set())

    @_around(checkpoint.torch, "save")
    def _(original, content, file):
        if content["update"] == update:
            assert reached.wait(60), "training waited for the write"
            time.sleep(0.5)
        original(content, file)


def drift(at_update, rank):
    def nudge(trainer, number):
        if number == at_update and _rank() == rank:
            trainer.state.flat.values[3] += 1e-4

    _before_updates(nudge)


def die_once(update, rank, marker_path):
    def die(_trainer, number):
        if number == update and _rank() == rank and not Path(marker_path).exists():
            Path(marker_path).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    _before_updates(die)


def stuck_device(update, lost_rank, clean_up_hangs):
    """As on NCCL when a host is lost: the collective never ends, whatever its timeout, and nor does a tidy exit."""
    distributed._SHUTDOWN_S = 1 if clean_up_hangs else 600

    def hang(*_):
        threading.Event().wait()

    def arm(_trainer, number):
        if number == update:
            if _rank() == lost_rank:
                hang()
            dist.all_reduce = hang
            atexit.register(hang)
            if clean_up_hangs:
                CheckpointManager.flush = hang

    _before_updates(arm)


def failing_collective(update, rank, kind, text):
    def fail(*_):
        raise {"memory": torch.OutOfMemoryError, "runtime": RuntimeError, "backend": dist.DistBackendError}[kind](text)

    def arm(_trainer, number):
        if number == update and _rank() == rank:
            dist.all_reduce = fail

    _before_updates(arm)


def wrong_hand_written_gradient(rank):
    """Only one small tensor's is wrong."""

    @_around(modules, "norm_backward")
    def _(original, site, grad):
        grad = original(site, grad)
        site.grads["bias"] = site.grads["bias"] * (-1 if _rank() == rank else 1)
        return grad


def no_room_for_the_plain_modules():
    @_around(GradAccumulator, "forward_backward")
    def _(original, accumulator, *rest):
        if not accumulator.model.encoder.fast_path:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original(accumulator, *rest)


def slow_compiler(rank, seconds):
    _around(fast_path, "compare_with_plain")(
        lambda original, *rest: time.sleep(seconds * (_rank() == rank)) or original(*rest)
    )


def environment(variables):
    os.environ.update(variables)


def no_compiler(cache_dir):
    os.environ.update(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(cache_dir))
    importlib.import_module("torch._inductor.config").cpp.cxx = (os.environ["CXX"],)


def uncompiled(fault=None):
    """The compiled path's own code runs, without the minutes that compiling takes."""
    torch.compile = lambda function, **_: function
    if fault == "optimiser":
        _around(scaled_adam, "_row_sums")(lambda original, values, grads: original(-values, grads))
    if fault == "large":

        @_around(CompiledPath, "layer")
        def _(original, path, layer, x, *rest):
            if len(x) > 12:
                raise torch._dynamo.exc.Unsupported("no kernel for so large a batch")
            return original(path, layer, x, *rest)

    if fault == "later":

        def fail(*_):
            raise torch._dynamo.exc.Unsupported("no kernel for so large a batch")

        _before_updates(lambda _, number: number == 3 and setattr(CompiledPath, "layer", fail))


def fresh_ranks():
    """The ranks start as they do on CUDA. So no fault reaches them, and a forked one would end at once."""
    main._may_fork = lambda _: False
    _before_updates(lambda *_: os._exit(9))


if __name__ == "__main__":  # for torchrun: the faults as JSON, then pretraining's flags
    from zipssl.pretrain.command import COMMAND

    for fault, arguments in json.loads(sys.argv[1]).items():
        globals()[fault](*arguments)
    COMMAND.main(sys.argv[2:])


def other_defaults():
    """As a later release might have."""
    for presets in (zipssl.pretrain.presets.PRESETS, zipssl.train.presets.FINETUNE_PRESETS):
        for name, preset in presets.items():
            presets[name] = replace(preset, augment=replace(preset.augment, mask_prob=0.9, spectral_jitter=2))
