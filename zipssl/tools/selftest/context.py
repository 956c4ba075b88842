"""What a check is given: the flags, this rank, and folders."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from zipssl.tools.selftest.settings import SelftestSettings
from zipssl.train.distributed import RankGroup
from zipssl.train.hardware import Hardware, choose_device_type
from zipssl.train.settings import TrainingSettings


@dataclass
class CheckContext:
    """The device is opened, and the ranks are joined, on first use, which is always in a worker."""

    settings: SelftestSettings
    ranks: RankGroup
    own_folder: Path
    shared_folder: Path | None  # None if the ranks have none in common
    host_threads: int = field(default_factory=torch.get_num_threads)

    @cached_property
    def device_type(self) -> str:
        return choose_device_type(TrainingSettings(device=self.settings.device), self.ranks.local_size)

    @cached_property
    def hardware(self) -> Hardware:
        settings = TrainingSettings(precision=self.settings.precision, compile=self.settings.compile)
        return Hardware(settings, self.device_type, self.ranks, self.host_threads)

    @cached_property
    def joined_ranks(self) -> RankGroup:
        self.ranks.join(self.hardware.device)
        self.hardware.agree_on_precision(self.ranks)
        return self.ranks

    @property
    def has_fast_path(self) -> bool:
        return self.hardware.compiles or self.device_type == "cpu"

    def synchronize(self) -> None:
        torch.get_device_module(self.device_type).synchronize()
