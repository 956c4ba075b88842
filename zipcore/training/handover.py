"""Handing a batch from a loader process to its rank through shared memory, of which a pipe carries only the outline."""

import io
import os
import pickle
import tempfile
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from zipcore.training.task import Batch


class Outline(NamedTuple):
    pickled: bytes  # the batch without its arrays' contents
    sizes_bytes: list[int]


class Slot:
    """Room for one batch at a time, shared with processes forked later.

    It is a file without a name. So it goes with the last process that holds it, however that ends, and the size of
    /dev/shm does not limit it.
    """

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self._file = io.BufferedRandom(io.FileIO(os.memfd_create("zipssl-batch"), "r+"))
        else:  # macOS, and Pythons built for an old C library
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def write(self, batch: Batch) -> Outline:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(batch, protocol=5, buffer_callback=buffers.append)
        with self._rewound("wb") as file:
            return Outline(pickled, [file.write(buffer.raw()) for buffer in buffers])

    def read(self, outline: Outline, pinned: bool) -> Batch:
        buffers = [_new_buffer(size, pinned).data for size in outline.sizes_bytes]
        with self._rewound("rb") as file:
            for buffer in buffers:
                file.readinto(buffer)
        batch: Batch = pickle.loads(outline.pickled, buffers=buffers)
        return batch

    def _rewound(self, mode: str) -> Any:
        """A file object of its own for each use, as one that was kept would remember another process's position."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), mode, closefd=False)


def pin(batch: Batch) -> Batch:
    arrays = {}
    for name, array in batch.arrays.items():
        arrays[name] = _new_buffer(array.nbytes, pinned=True).view(array.dtype).reshape(array.shape)
        arrays[name][...] = array
    return replace(batch, arrays=arrays)


def _new_buffer(size_bytes: int, pinned: bool) -> NDArray[np.uint8]:
    """One for each array: torch knows a pinned block by its start, and keeps it until the copy from it is done."""
    return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=pinned).numpy()
