"""Pretraining's defaults, for each size of model."""

from dataclasses import dataclass

from zipssl.data.masking import AugmentConfig
from zipssl.data.sampler import REAL_SHARE
from zipssl.train.presets import Preset
from zipssl.train.schedule import PUBLISHED_LR, ScheduleDefaults

_PUBLISHED_CROP_S = 15.625
_PUBLISHED_WARMUP_UPDATES = 5000
_PUBLISHED_DECAY_UPDATES = (7500, 7900)  # the second is 10.5 epochs of LibriSpeech


@dataclass(frozen=True)
class PretrainPreset(Preset):
    base_lr: float
    updates_for_an_hour: float
    length_exponent: float = 0.5  # the run grows with this power of the corpus
    crop_s: float = _PUBLISHED_CROP_S
    augment: AugmentConfig = AugmentConfig(mask_prob=0.67)  # half of the frames, as k2SSL's runs really masked
    max_lr: float = PUBLISHED_LR
    unmasked_weight: float = 0.0

    def schedule_defaults(self, corpus_hours: float, epoch_s: float) -> ScheduleDefaults:
        updates = self.updates_for_an_hour * corpus_hours**self.length_exponent
        num_epochs = max(1, round(updates * self.batch_s * REAL_SHARE / epoch_s))
        return ScheduleDefaults(
            self.batch_s,
            self.max_duration_s,
            self.base_lr,
            num_epochs,
            _PUBLISHED_WARMUP_UPDATES,
            _PUBLISHED_DECAY_UPDATES,
            self.max_lr,
            rubik_lr_factor=self.rubik_lr_factor,
        )


# batch_s, max_duration_s, base_lr, updates_for_an_hour, length_exponent, crop_s, augment
_TINY = PretrainPreset(
    *(40, 80, 0.05, 1400, 0.75, 5.12, AugmentConfig(0.67, 4, spectral_jitter=1)),
    max_lr=0.1,
    unmasked_weight=1.0,
    rubik_lr_factor=1.5,
)
PRESETS = {
    "tiny": _TINY,
    "mini": _TINY,
    "small": PretrainPreset(600, 200, 0.03, 5000),
    "base": PretrainPreset(4800, 200, 0.045, 7400),
    "large": PretrainPreset(11200, 100, 0.045, 7400),
}
