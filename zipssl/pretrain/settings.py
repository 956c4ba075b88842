"""The flags of `ssl.pretrain`."""

from dataclasses import dataclass, field
from pathlib import Path

from zipssl.config import option
from zipssl.errors import UserError
from zipssl.models.settings import EncoderSettings
from zipssl.train.settings import DurationSettings, MaskSettings, TrainingSettings

NOISE_PROB = 0.2


@dataclass(frozen=True)
class PretrainSettings:
    """Pretrain an encoder to predict the k-means labels of masked frames. Repeat the command to resume."""

    training: TrainingSettings = field(default_factory=TrainingSettings)
    label_dir: Path | None = option(None, "where ssl.kmeans wrote the labels (default: MANIFEST_DIR/labels)")
    durations: DurationSettings = field(default_factory=DurationSettings)
    crop_duration: float | None = option(None, "longer cuts are cropped at random to this", "data", at_least=0.5)
    max_sample_size: int | None = option(None, "--crop-duration in samples", "data", at_least=8000)
    masks: MaskSettings = field(default_factory=MaskSettings)
    overlap_prob: float = option(
        0.0, "share of the utterances that another one is mixed into, as in WavLM", "noise", at_least=0, at_most=1
    )
    noise_cuts: Path | None = option(None, "lhotse cuts of noise to mix in", "noise")
    noise_prob: float | None = option(
        None, f"share of the utterances that get that noise (default: {NOISE_PROB})", "noise", above=0, at_most=1
    )
    logit_temp: float = option(0.1, "the logits are divided by this", "loss", above=0)
    pred_masked_weight: float = option(1.0, "weight of masked frames", "loss", above=0)
    pred_nomask_weight: float | None = option(
        None, "weight of the other frames (default: 1 for tiny and mini, else 0)", "loss", at_least=0
    )
    loss_weights: float = option(10.0, "weight of the waveform front end's feature penalty", "loss", at_least=0)
    encoder: EncoderSettings = field(default_factory=EncoderSettings)

    def __post_init__(self) -> None:
        if self.masks.mask_prob == 0:
            raise UserError("--mask-prob 0 leaves nothing to predict", "Give a share such as 0.65")
        if self.noise_prob and not self.noise_cuts:
            raise UserError("--noise-prob needs noise to mix in", "Give --noise-cuts, or use --overlap-prob")
        if self.noise_cuts and self.overlap_prob + (self.noise_prob or NOISE_PROB) > 1:
            raise UserError(
                "--overlap-prob and --noise-prob add up to more than 1", "Lower one: no utterance gets both"
            )
