"""Pretraining's defaults, for each size of model. docs/results.md has the trials behind `tiny`'s."""

from dataclasses import dataclass

from zipcore.masking import Corruption
from zipcore.training.planner import REAL_SHARE
from zipcore.training.schedule import PUBLISHED_LR, Recipe

_PUBLISHED_CROP_S = 15.625
_PUBLISHED_WARMUP_UPDATES = 5000
_PUBLISHED_DECAY_UPDATES = (7500, 7900)  # the second is 10.5 epochs of LibriSpeech


@dataclass(frozen=True)
class Preset:
    batch_s: float
    max_duration_s: float
    base_lr: float
    updates_for_an_hour: float
    length_exponent: float = 0.5  # the run grows with this power of the corpus
    crop_s: float = _PUBLISHED_CROP_S
    corruption: Corruption = Corruption(mask_prob=0.67)  # half of the frames, as k2SSL's runs really masked
    max_lr: float = PUBLISHED_LR

    def recipe(self, corpus_hours: float, epoch_s: float) -> Recipe:
        updates = self.updates_for_an_hour * corpus_hours**self.length_exponent
        num_epochs = max(1, round(updates * self.batch_s * REAL_SHARE / epoch_s))
        return Recipe(
            self.batch_s,
            self.max_duration_s,
            self.base_lr,
            num_epochs,
            _PUBLISHED_WARMUP_UPDATES,
            _PUBLISHED_DECAY_UPDATES,
            self.max_lr,
        )


PRESETS = {
    "tiny": Preset(40, 80, 0.05, 1400, 0.75, 5.12, Corruption(0.67, 4, spectral_jitter=1), max_lr=0.1),
    "small": Preset(600, 200, 0.03, 5000),
    "base": Preset(4800, 200, 0.045, 7400),
    "large": Preset(11200, 100, 0.045, 7400),
}
