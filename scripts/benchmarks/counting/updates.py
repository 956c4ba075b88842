"""Real updates of a real run on the meta device, with the work that each gave it."""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from scripts.benchmarks.counting.meta_device import like_a_gpu
from scripts.benchmarks.counting.tally import Counting, Tally
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.loader import Loader
from zipssl.data.sampler import SamplerState
from zipssl.models.regularisers import Regularisation
from zipssl.tools.stages import find_training_command
from zipssl.train.checkpointing import ExpDir
from zipssl.train.distributed import RankGroup
from zipssl.train.hardware import Hardware
from zipssl.train.loop import Trainer
from zipssl.train.setup import set_up
from zipssl.train.task import StepContext


class UpdateCounter:
    def __init__(self) -> None:
        self._num_sums = 0
        self.counting = Counting(self._read)

    def count(self, stage: str, corpus: Path, flags: str, clocks: Sequence[float]) -> list[Tally]:
        """An update at each of the regularisers' clocks, after one that warms up."""
        command = find_training_command(stage)
        flags += f" --compile 1 --device cpu --precision bf16 --on-the-fly-feats 1 --num-updates {10**7}"
        settings = command.parse([*flags.split(), "--manifest-dir", str(corpus)], stage)[0]
        run = set_up(settings, command.import_task(), ExpDir(corpus / "never-written", stage), 1)
        self._num_sums = len(run.task.sum_names)
        hardware = Hardware(run.settings, "cpu", RankGroup(), 1)
        hardware.device = torch.device("meta")
        counted = []
        with like_a_gpu(), closing(Loader(run.task.datasets, 0)) as loader:
            trainer = Trainer(run, RankGroup(), hardware, loader, None, threading.Event())
            accumulator, updates = trainer.accumulator, run.sampler().updates(SamplerState())
            for clock, update in zip([None, *clocks], updates, strict=False):
                loaded = [
                    (part, loader.request("train", part.sampled)) for part in accumulator.micro_batches(update.sampled)
                ]
                samples = round((clock or 0) * run.progress.schedule.regulariser_tick_s * SAMPLE_RATE)
                run.progress.position = replace(run.progress.position, samples=samples)
                self.counting.tally = Tally(audio_s=float(update.sampled.lengths.sum()) / SAMPLE_RATE)
                with self.counting:
                    if clock is None:  # compile every regulariser, as a run's check of its first batch does
                        accumulator.run(
                            "train", loaded, StepContext(Regularisation(0, 0, every_rule_fires=True)), 1.0, 0
                        )
                    trainer.update(update, loaded)
                counted.append(self.counting.tally)
        return counted[1:]

    def _read(self, tensor: Tensor) -> Tensor:
        """Sums of 1, and no fault flag."""
        return (torch.arange(tensor.numel()) < self._num_sums).to(tensor.dtype).view(tensor.shape)
