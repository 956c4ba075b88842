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
class Context:
    """The device is opened, and the ranks join, only in a worker and only when a check asks."""

    settings: SelftestSettings
    ranks: RankGroup
    own_folder: Path
    shared_folder: Path | None
    host_threads: int = field(default_factory=torch.get_num_threads)

    @cached_property
    def device_type(self) -> str:
        return choose_device_type(self._training_settings, self.ranks.local_size)

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware(self._training_settings, self.device_type, self.ranks, self.host_threads)

    @cached_property
    def joined_ranks(self) -> RankGroup:
        self.ranks.join(self.hardware.device)
        self.hardware.agree_on_precision(self.ranks)
        return self.ranks

    @property
    def is_compiled(self) -> bool:
        return self.device_type == "cuda" if self.settings.compile is None else self.settings.compile

    @property
    def has_tuned_path(self) -> bool:
        return self.is_compiled or self.device_type == "cpu"

    @property
    def folder(self) -> Path:
        return self.shared_folder or self.own_folder

    @property
    def writes(self) -> bool:
        """Whether it falls to this rank to fill `folder`."""
        return self.ranks.is_first or self.shared_folder is None

    def synchronize(self) -> None:
        if self.device_type == "cuda":
            torch.cuda.synchronize()

    @property
    def _training_settings(self) -> TrainingSettings:
        return TrainingSettings(device=self.settings.device, precision=self.settings.precision)
