"""Fine-tuning's defaults, for each size of model. docs/results.md has the trials behind `tiny`'s."""

import math
from dataclasses import dataclass

from zipcore.masking import Corruption
from zipcore.training.planner import REAL_SHARE
from zipcore.training.schedule import Recipe

_LOSS_WARMUP_UPDATES = 2000
_DECAY_UPDATES = (100_000, 100_000)
_HOLD_SHARE = 0.05
_MOST_GROWTH = 1.5  # of the rate, with the batch
_PUBLISHED = Corruption(mask_prob=0.65, mask_channel_prob=0.5, mask_channel_length=64)


@dataclass(frozen=True)
class Preset:
    batch_s: float
    max_duration_s: float
    pretrained_lr: float
    scratch_lr: float
    updates_for_an_hour: float  # the length of the run grows with the square root of the transcribed audio
    corruption: Corruption = _PUBLISHED
    encoder_lr_scale: float = 1  # of a pretrained encoder
    prefers_25_hz: bool = False  # for characters too, if the transcripts fit

    def recipe(self, epoch_s: float, is_pretrained: bool) -> Recipe:
        updates = max(300, self.updates_for_an_hour * math.sqrt(epoch_s / 3600))
        base_lr = self.pretrained_lr if is_pretrained else self.scratch_lr
        return Recipe(
            batch_s=self.batch_s,
            max_duration_s=self.max_duration_s,
            base_lr=base_lr,
            max_lr=base_lr * _MOST_GROWTH,
            num_epochs=max(1, round(updates * self.batch_s * REAL_SHARE / epoch_s)),
            warmup_updates=100 if is_pretrained else 500,
            decay_updates=_DECAY_UPDATES,
            loss_warmup_updates=_LOSS_WARMUP_UPDATES,
            hold_share=_HOLD_SHARE if is_pretrained else 0,
            encoder_lr_scale=self.encoder_lr_scale if is_pretrained else 1,
        )


PRESETS = {
    "tiny": Preset(30, 64, 0.06, 0.05, 1800, Corruption(0.1, 5, spectral_jitter=1), 0.5, prefers_25_hz=True),
    "small": Preset(200, 200, 0.005, 0.03, 3000),
    "base": Preset(600, 200, 0.002, 0.03, 3000),
    "large": Preset(600, 100, 0.001, 0.03, 3000),
}
