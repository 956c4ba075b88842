"""Training defaults for each size of model. Those of fine-tuning also serve a user's task."""

import math
from dataclasses import dataclass, field

from zipssl.data.masking import AugmentConfig
from zipssl.data.sampler import REAL_SHARE
from zipssl.train.schedule import RUBIK_LR_FACTOR, ScheduleDefaults
from zipssl.train.settings import FreezeSettings

_DECAY_UPDATES = (100_000, 100_000)
_FREEZE_SHARE = 0.05
_MAX_LR_GROWTH = 1.5  # the most that a larger batch raises the rate
_PUBLISHED = AugmentConfig(mask_prob=0.65, mask_channel_prob=0.5, mask_channel_length=64)


@dataclass(frozen=True)
class Preset:
    """Saved with a run, so that a resume keeps it."""

    batch_s: float
    max_duration_s: float
    rubik_lr_factor: float = field(default=RUBIK_LR_FACTOR, kw_only=True)  # its rate over ScaledAdam's


@dataclass(frozen=True)
class FinetunePreset(Preset):
    pretrained_lr: float
    scratch_lr: float
    updates_for_an_hour: float  # the length of the run grows with the square root of the transcribed audio
    augment: AugmentConfig = _PUBLISHED
    encoder_lr_scale: float = 1  # of a pretrained encoder
    prefers_25_hz: bool = False  # for characters too, if the transcripts fit

    def schedule_defaults(self, epoch_s: float, is_pretrained: bool, freeze: FreezeSettings) -> ScheduleDefaults:
        updates = max(300, self.updates_for_an_hour * math.sqrt(epoch_s / 3600))
        base_lr = self.pretrained_lr if is_pretrained else self.scratch_lr
        return ScheduleDefaults(
            batch_s=self.batch_s,
            max_duration_s=self.max_duration_s,
            base_lr=base_lr,
            max_lr=base_lr * _MAX_LR_GROWTH,
            num_epochs=max(1, round(updates * self.batch_s * REAL_SHARE / epoch_s)),
            warmup_updates=100 if is_pretrained else 500,
            decay_updates=_DECAY_UPDATES,
            freeze_share=_FREEZE_SHARE if is_pretrained else 0,
            freeze_updates=freeze.freeze_encoder_updates,
            encoder_lr_scale=freeze.encoder_lr_scale or (self.encoder_lr_scale if is_pretrained else 1),
            rubik_lr_factor=self.rubik_lr_factor,
        )


# batch_s, max_duration_s, pretrained_lr, scratch_lr, updates_for_an_hour, augment, encoder_lr_scale
_TINY = FinetunePreset(
    30, 64, 0.06, 0.05, 1800, AugmentConfig(0.1, 5, spectral_jitter=1), 0.5, prefers_25_hz=True, rubik_lr_factor=1.5
)
FINETUNE_PRESETS = {
    "tiny": _TINY,
    "mini": _TINY,
    "small": FinetunePreset(200, 200, 0.005, 0.03, 3000),
    "base": FinetunePreset(600, 200, 0.002, 0.03, 3000),
    "large": FinetunePreset(600, 100, 0.001, 0.03, 3000),
}
