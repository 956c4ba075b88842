"""The loader's workers, pieces and shared memory."""

import multiprocessing
import os
from contextlib import closing
from itertools import count

import numpy as np
import pytest
import torch

from tests.data.test_datasets import everything, finetuning, pretraining
from tests.train.kit import wait_until
from zipssl.data import loader, shared_memory
from zipssl.data.dataset import Batch
from zipssl.data.loader import Loader, count_workers
from zipssl.data.microbatches import MicroBatch
from zipssl.train.task import StepContext

FLAGS = "--compile 1 --on-the-fly-feats 1"


def assert_same(found, expected):
    assert (found.cut_ids, found.skipped) == (expected.cut_ids, expected.skipped)
    assert found.arrays.keys() == expected.arrays.keys()
    for name, array in expected.arrays.items():
        np.testing.assert_array_equal(found.arrays[name], array, strict=True)


@pytest.mark.parametrize("build", [pretraining, finetuning])
def test_workers_change_no_array_and_pieces_change_no_loss(tunes, monkeypatch, build):
    monkeypatch.setattr(loader, "PIECE_S", 10.0)
    task = build(tunes, FLAGS)
    model, draws = task.build_model(), everything(task)
    parts = [draws, draws[:1], draws[3:14], draws[5:7]] * 2  # slots are used again, for more and for less
    with closing(Loader(task.datasets, 0)) as own, closing(Loader(task.datasets, 2)) as workers:
        for part, get in [(part, workers.request("train", part)) for part in parts]:
            assert_same(get(), own.request("train", part)())
        batches = workers.request("train", draws)(), task.datasets["train"].load(draws)
    assert len(batches[0].arrays["speech"]) > len(batches[1].arrays["speech"])  # each piece ends in blank rows
    sums = [
        task.losses(model, {k: torch.from_numpy(v) for k, v in each.arrays.items()}, StepContext()) for each in batches
    ]
    torch.testing.assert_close(*sums, rtol=1e-4, atol=0)


@pytest.mark.parametrize(("piece_s", "shares_ahead"), [(1000.0, 4), (10.0, 1)])
def test_fewer_shares_are_loaded_ahead_when_they_are_large(tunes, monkeypatch, piece_s, shares_ahead):
    monkeypatch.setattr(loader, "PIECE_S", piece_s)
    task, numbers = pretraining(tunes), count()
    with closing(Loader(task.datasets, 2)) as workers:
        shares = workers.prefetch("train", ((number, [MicroBatch((0,), everything(task))]) for number in numbers))
        assert [next(shares)[0] for _ in range(3)] == [0, 1, 2]
        assert next(numbers) == 3 + shares_ahead


def test_a_rank_whose_worker_is_killed_loads_the_same_itself(tunes, monkeypatch, capsys):
    monkeypatch.setattr(loader, "PIECE_S", 10.0)
    task, others = pretraining(tunes, FLAGS), multiprocessing.active_children()
    draws = everything(task)
    with closing(Loader(task.datasets, 2)) as workers:
        expected = workers.request("train", draws)()
        worker, _ = set(multiprocessing.active_children()) - set(others)
        worker.kill()
        wait_until(lambda: multiprocessing.active_children() == others, "its sibling has ended too")
        for get in [workers.request("train", draws) for _ in range(3)]:
            assert_same(get(), expected)
    assert capsys.readouterr().err.count("a loader process died") == 1


@pytest.mark.parametrize("has_memfd", [True, False])
def test_a_slot_has_no_name_to_leave_behind_and_keeps_any_array(monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    arrays = {"none": np.zeros((2, 0), np.int64), "mask": np.eye(3, dtype=bool), "many": np.arange(1e6)}
    with closing(shared_memory.SharedBuffer()) as slot:
        for batch in (Batch(arrays, ["a"], {"b": "gone"}), Batch({}, [])):
            outline = slot.write(batch)
            assert len(outline.pickled) < 1000 and os.fstat(slot._file.fileno()).st_nlink == 0
            assert_same(slot.read(outline, pinned=False), batch)


@pytest.mark.parametrize("piece_s", [10.0, 1000.0])
def test_batches_arrive_pinned_once_a_gpu_is_in_use(tunes, monkeypatch, device, piece_s):
    monkeypatch.setattr(loader, "PIECE_S", piece_s)
    task = pretraining(tunes, FLAGS)
    with closing(Loader(task.datasets, 1)) as workers:
        torch.zeros(1, device=device)
        batch = workers.request("train", everything(task))()
    assert torch.from_numpy(batch.arrays["speech"]).is_pinned() == torch.cuda.is_initialized()
    if device == "cpu":
        monkeypatch.setattr(shared_memory, "_new_buffer", lambda size, pinned: np.empty(size, np.uint8))
    assert_same(shared_memory.pin(batch), batch)


@pytest.mark.parametrize(
    ("asked", "device_type", "cores", "ranks", "expected"),
    [
        (None, "cuda", 96, 8, 11),
        (None, "cuda", 96, 1, 16),
        (None, "cuda", 4, 4, 1),
        (None, "cpu", 96, 1, 2),
        (0, "cuda", 96, 1, 0),
    ],
)
def test_workers_follow_the_cores_of_a_gpus_rank(monkeypatch, asked, device_type, cores, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
    assert count_workers(asked, device_type, ranks) == expected
