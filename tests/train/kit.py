"""Training commands as real processes that can be signalled, spied on and made to fail."""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import torch

from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import write_labels
from zipssl.tools.selftest.tone_corpus import make_corpus as make_corpus

STAGES = {"pretrain": "zipssl.pretrain.command", "finetune": "finetune.train", "first_note": "tests.custom.first_note"}
SIZES = (
    "--downsampling-factor 1,2 --num-encoder-layers 1 --encoder-dim 16,24 --encoder-unmasked-dim 12 "
    "--feedforward-dim 32 --num-heads 2 --cnn-module-kernel 5 --query-head-dim 4 --value-head-dim 4 --pos-dim 8"
)
QUIET = "--precision fp32 --device cpu --tensorboard 0 --num-workers 0 --log-interval 1 --valid-interval 1000"

# Importing torch takes longer than these runs do, so they are forked from a process that has done it.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    ["zipssl.train.main", "zipssl.pretrain.task", "finetune.task", "torch._dynamo", "tests.train.faults"]
)
_numbers = count()


def flags_for(stage, manifests, folder, flags):
    masks = "--mask-length 4" if stage == "pretrain" else ""
    return f"--manifest-dir {manifests} --exp-dir {folder} {SIZES} {QUIET} {masks} {flags}".split()


class Job:
    """`faults` maps names in tests/train/faults.py to their arguments."""

    def __init__(self, stage, manifests, folder, flags="", **faults):
        self.folder, self.stage = Path(folder), stage
        self._output = self.folder.with_name(f"{self.folder.name}-{next(_numbers)}")
        self._output.mkdir(parents=True)
        argv = [*flags_for(stage, manifests, folder, flags), "--json"]
        self._process = FORKSERVER.Process(target=_main, args=(STAGES[stage], argv, self._output, faults))
        self._process.start()
        self.pid = self._process.pid

    def wait(self, status=0, timeout_s=180):
        self._process.join(timeout_s)
        ended = self._process.exitcode
        try:
            assert ended == status, f"ended with {ended}:\n{self.stderr}"
            assert "Traceback" not in self.stderr, self.stderr
            wait_until(lambda: not self.processes(), "every process has ended")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        return self

    def processes(self):
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
                found += [int(stat.parent.name)] * (int(group) == self.pid and state != "Z")
        return found

    def wait_for_update(self, update):
        wait_until(lambda: len(self.metrics) >= update or not self._process.is_alive(), f"update {update}")
        return self

    @property
    def stderr(self):
        return (self._output / "stderr").read_text()

    @property
    def result(self):
        return json.loads((self._output / "stdout").read_text())

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    def events(self, kind):
        return [event for event in read_lines(self.folder / "events.jsonl") if event["kind"] == kind]

    def seen(self, kind):
        """What the `spy` fault recorded, on all ranks."""
        lines = [line for path in sorted(self._output.glob("spy-*.jsonl")) for line in read_lines(path)]
        return [line for line in lines if line["kind"] == kind]

    def gradient(self):
        return torch.load(self._output / "gradient.pt")

    def weights(self):
        return weights_of(self.folder / f"{self.stage}.pt")


def train(stage, manifests, folder, flags="", status=0, **faults):
    return Job(stage, manifests, folder, flags, **faults).wait(status)


def label(manifests, labels_of, num_classes, rate_hz=50, name="labels"):
    """Write `labels_of(corpus, row)` for both splits. `name` is the folder's, and the codebook's hash."""
    for split in ("train", "dev"):
        corpus, header = Corpus.of_split(manifests, split), {"rate_hz": rate_hz, "num_classes": num_classes}
        write_labels(manifests / name, split, corpus, partial(labels_of, corpus), **header, codebook_hash=name)


def weights_of(path):
    return torch.cat([tensor.flatten() for tensor in torch.load(path, weights_only=True)["model"].values()])


def read_lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def wait_until(condition, what, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def _main(module, argv, output, faults):
    os.setsid()
    os.chdir(output)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
    if "cuda" in argv:
        torch.backends.cudnn.allow_tf32 = False
        # Only forked ranks inherit that and the faults, and this process has not touched CUDA.
        importlib.import_module("zipssl.train.main")._may_fork = lambda _: True
    for name, arguments in faults.items():
        getattr(importlib.import_module("tests.train.faults"), name)(*arguments)
    importlib.import_module(module).COMMAND.main(argv, module)
