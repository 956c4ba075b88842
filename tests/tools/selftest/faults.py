"""Faults, patched into `zipssl selftest` before it starts. The processes that it forks inherit them."""

import ctypes
import json
import os
import resource
import sys
import time
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

from tests.train.faults import _around
from zipssl import checkpoint
from zipssl.asr.model import AsrModel
from zipssl.asr.recognizer import Recognizer
from zipssl.data.corpus import Corpus
from zipssl.errors import AudioError
from zipssl.models.zipformer.model import Zipformer
from zipssl.tools.selftest.worker import CheckWorker
from zipssl.train import step
from zipssl.train.hardware import Hardware
from zipssl.train.loop import Trainer
from zipssl.train.state import TrainState


def _on_rank(rank, action):
    """Call `action` when that rank opens its device, which needs no other rank."""

    @_around(Hardware, "__init__")
    def _(original, hardware, settings, device_type, ranks, host_threads):
        original(hardware, settings, device_type, ranks, host_threads)
        if ranks.local_rank == rank:
            action()


def missing_library():
    sys.modules["soxr"] = None


def other_numpy(rank):
    if os.environ["RANK"] == str(rank):
        np.__version__ = "2.0.0rc1"


def lossy_disk():
    @_around(checkpoint.torch, "save")
    def _(original, content, file):
        original(content, file)
        file.truncate(file.tell() // 2)


def broken_device(rank):
    def refuse():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    _on_rank(rank, refuse)


def coarse_arithmetic():
    _around(functional, "conv1d")(
        lambda original, x, *rest: original(x.bfloat16().float() if x.itemsize == 4 else x, *rest)
    )


def garbled_sums():
    @_around(dist, "all_reduce")
    def _(original, tensor):
        original(tensor)
        tensor[5] += 1


def in_large_products(what, rank):
    """Only the precision check multiplies in float64."""
    actions = {"crash": lambda: ctypes.string_at(0), "hang": _sleep_for_ever}

    def plant():
        @_around(functional, "linear")
        def _(original, x, *rest):
            return actions[what]() if x.dtype == torch.float64 else original(x, *rest)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _on_rank(rank, plant)


def _sleep_for_ever():
    time.sleep(1000)


def timeout_only_for(name):
    """Later checks get the default timeout, as a busy host may need longer than the short one that was given."""

    @_around(CheckWorker, "run")
    def _(original, worker, check, *rest):
        if check.name != name:
            worker._given_timeout_s = None
        return original(worker, check, *rest)


def error_in_update(rank):
    """The other ranks are left waiting in the update's all-reduce."""

    @_around(Trainer, "update")
    def _(original, trainer, *rest):
        if trainer.ranks.rank == rank and trainer.run.exp_dir.stage == "pretrain":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return original(trainer, *rest)


def wrong_fast_path(where, frontend=None, head=None):
    """The fast path's output, or only its gradient, is a third too large, for one front end and head or for all."""
    heads = []

    @_around(step.GradAccumulator, "evaluate")
    def _(original, accumulator, *rest):
        heads[:] = accumulator.model.heads.names if isinstance(accumulator.model, AsrModel) else ["pretraining"]
        return original(accumulator, *rest)

    @_around(Zipformer, "forward")
    def _(original, encoder, *arguments, **options):
        encoded = original(encoder, *arguments, **options)
        if not (encoder.fast_path and frontend in (None, encoder.config.frontend) and head in (None, *heads)):
            return encoded
        excess = encoded.frames if where == "output" else encoded.frames - encoded.frames.detach()
        return encoded._replace(frames=encoded.frames + excess / 3)


def idle_optimiser():
    _around(TrainState, "step")(lambda original, state, _head_lr, _encoder_lr, *rest: original(state, 0.0, 0.0, *rest))


def frames_in_reverse():
    _around(Recognizer, "search_frames")(lambda original, it, frames, *rest: original(it, frames.flip(1), *rest))


def forgetful_resume():
    @_around(TrainState, "restore_tensors")
    def _(original, state, saved):
        original(state, replace(saved, training=replace(saved.training, optimizer="another")))


def unrecognised_out_of_memory():
    step.is_out_of_memory = lambda error: False


def forgetful_retry():
    @_around(step.GradAccumulator, "_resplit")
    def _(original, accumulator, split, loaded):
        pieces = original(accumulator, split, loaded)
        return pieces[1:] if len(pieces) > len(loaded) else pieces


def unreadable_flac():
    @_around(Corpus, "load_audio")
    def _(original, corpus, row, *rest, **options):
        if corpus.audio_path(row).name == "train03.flac":
            raise AudioError("the decoder lost sync", "Replace the file")
        return original(corpus, row, *rest, **options)


if __name__ == "__main__":  # for torchrun: the faults as JSON, then the flags
    from zipssl.tools.selftest.command import COMMAND

    for fault, arguments in json.loads(sys.argv[1]).items():
        globals()[fault](*arguments)
    COMMAND.main(sys.argv[2:])
