"""Passing a batch from a loader process to its rank: the arrays through shared memory, the rest through a pipe."""

import io
import os
import pickle
import tempfile
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from zipssl.data.dataset import Batch


class BatchHeader(NamedTuple):
    pickled: bytes  # the batch without its arrays' contents
    sizes_bytes: list[int]


class SharedBuffer:
    """Room for one batch at a time, shared with processes forked later.

    It is an anonymous file, so it is freed even if its processes are killed, and /dev/shm's size does not limit it.
    """

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self._file = io.BufferedRandom(io.FileIO(os.memfd_create("zipssl-batch"), "r+"))
        else:  # macOS, and Pythons built for an old C library
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def write(self, batch: Batch) -> BatchHeader:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(batch, protocol=5, buffer_callback=buffers.append)
        with self._rewound() as file:
            return BatchHeader(pickled, [file.write(buffer.raw()) for buffer in buffers])

    def read(self, header: BatchHeader, pinned: bool) -> Batch:
        buffers = [_new_buffer(size, pinned).data for size in header.sizes_bytes]
        with self._rewound() as file:
            for buffer in buffers:
                file.readinto(buffer)
        batch: Batch = pickle.loads(header.pickled, buffers=buffers)
        return batch

    def _rewound(self) -> io.BufferedRandom:
        """A new file object each time: the processes share one file position, which a kept object would cache."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), "r+b", closefd=False)


def pin(batch: Batch) -> Batch:
    arrays = {}
    for name, array in batch.arrays.items():
        arrays[name] = _new_buffer(array.nbytes, pinned=True).view(array.dtype).reshape(array.shape)
        arrays[name][...] = array
    return replace(batch, arrays=arrays)


def _new_buffer(size_bytes: int, pinned: bool) -> NDArray[np.uint8]:
    """One for each array: torch tracks a pinned block by its first address, to keep it until its upload is done."""
    return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=pinned).numpy()
