"""The flags that every training stage has."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.config import option
from zipssl.data.masking import AugmentConfig
from zipssl.data.mix_settings import MANIFEST_DIR_DEFAULT, MixSettings
from zipssl.errors import UserError
from zipssl.models.settings import EncoderSettings, ModelSize
from zipssl.optim.schedules import OptimizerName
from zipssl.paths import MANIFEST_DIR


@dataclass(frozen=True)
class TrainingSettings:
    manifest_dir: Path | None = option(None, f"where manifests.prepare wrote the cuts {MANIFEST_DIR_DEFAULT}")
    exp_dir: Path | None = option(None, "the run's folder (default: exp/pretrain or exp/finetune)")
    model: ModelSize | None = option(None, "sizes, and the settings that suit them (default: follows the corpus)")
    init: Path | None = option(
        None, "start from this checkpoint's weights, ours or k2SSL's", aliases=["--pretrained-dir"]
    )
    world_size: int | None = option(None, "ranks, one per GPU (default: 1, or torchrun's count)", at_least=1)
    num_epochs: int | None = option(None, "length of the run (default: follows the corpus)", at_least=1)
    num_updates: int | None = option(None, "length of the run, in updates", at_least=1, alternative_to="num_epochs")
    seed: int = option(42, "fixes the first weights, the order, the masks and every random drop", at_least=0)

    mix: MixSettings = field(default_factory=MixSettings, kw_only=True)

    batch_duration: float | None = option(None, "nominal seconds of audio per update", "batch", above=0)
    max_duration: float | Literal["auto"] | None = option(
        None,
        "padded seconds per micro-batch; caps memory. `auto`, the default on a GPU, finds the cap",
        "batch",
        above=0,
    )
    accum_grad: int | None = option(
        None, "makes the batch accum-grad x max-duration x world-size, as in icefall", "batch", at_least=1
    )
    quadratic_duration: float | None = option(
        None, "an utterance of d seconds counts d + d^2 / X against --max-duration", "batch", above=0
    )
    loss_reduction: Literal["sum", "mean"] = option("sum", "`mean` divides by the update's frame count", "batch")

    optimizer: OptimizerName | None = option(None, "(default: scaled-adam; a resume may switch)", "schedule")
    base_lr: float | None = option(None, "learning rate (default: follows the batch)", "schedule", above=0)
    warmup_batches: float | None = option(None, "updates of warm-up", "schedule", at_least=0)
    warmup_start: float = option(0.0, "share of the rate at which warm-up starts", "schedule", at_least=0, at_most=1)
    lr_batches: float | None = option(None, "updates after which Eden's first term decays", "schedule", above=0)
    lr_epochs: float | None = option(None, "epochs after which Eden's second term decays", "schedule", above=0)
    lr_hours: float | None = option(None, "the same in nominal hours", "schedule", above=0, alternative_to="lr_epochs")
    ref_duration: float | None = option(
        None, "nominal seconds per tick of the regularisers' clock", "schedule", above=0
    )
    regularisers: bool = option(True, "Balancer, Whiten, dropout and the scheduled skips", "schedule")
    use_averaged_model: bool = option(True, "end with a running average of the late weights", "schedule")
    average_period: int | None = option(None, "updates between the weights that are averaged", "schedule", at_least=1)

    device: Literal["auto", "cpu", "cuda"] = option("auto", "`auto` takes CUDA if there is a GPU", "hardware")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "`auto` takes bf16 where the hardware has it, else fp16 on a GPU and fp32 on a CPU", "hardware"
    )
    use_fp16: bool = option(False, "the same as --precision fp16", "hardware")
    num_workers: int | None = option(
        None, "loader processes per rank (default: follows the cores per rank)", "hardware", at_least=0
    )
    feature_cache_gb: float = option(8.0, "cache filterbanks on disk if they fit in this", "hardware", at_least=0)
    on_the_fly_feats: bool = option(False, "the same as --feature-cache-gb 0", "hardware")
    compile: bool | None = option(
        None, "train under torch.compile, which needs a compiler (default: 1 on a GPU, 0 on a CPU)", "hardware"
    )
    deterministic: bool = option(False, "make a run on GPUs repeat and resume bit for bit; slower", "hardware")
    checkpoint_activations: bool = option(False, "recompute layers in the backward pass, to save memory", "hardware")
    rank_timeout: float = option(600.0, "seconds to wait for another rank", "hardware", above=0)

    save_every_n: int | None = option(None, "updates between checkpoints", "checkpoints and logs", at_least=1)
    keep_last_k: int = option(
        3, "recent checkpoints kept, besides a thinning series of old ones", "checkpoints and logs", at_least=2
    )
    valid_interval: int | None = option(None, "updates between validations", "checkpoints and logs", at_least=1)
    log_interval: int | None = option(None, "updates between log lines", "checkpoints and logs", at_least=1)
    tensorboard: bool = option(True, "write TensorBoard events", "checkpoints and logs")
    auto_recover: bool = option(True, "roll back and lower the rate when the run diverges", "checkpoints and logs")
    inf_check: bool = option(False, "watch every module for NaN and infinity; slow", "checkpoints and logs")
    start_epoch: int = option(
        1, "accepted from icefall; a run always goes on from where it was", "checkpoints and logs", at_least=1
    )

    def __post_init__(self) -> None:
        if not self.manifest_dir and not self.mix.corpus:
            object.__setattr__(self, "manifest_dir", MANIFEST_DIR)
        if self.num_epochs and self.num_updates:
            raise UserError("--num-epochs and --num-updates both set the length of the run", "Give one of them")
        if self.lr_epochs and self.lr_hours:
            raise UserError("--lr-epochs and --lr-hours set the same thing", "Give one of them")
        if self.use_fp16 and self.precision not in ("auto", "fp16"):
            raise UserError(f"--use-fp16 1 contradicts --precision {self.precision}", "Give one of them")
        if self.max_duration == "auto" and self.accum_grad:
            raise UserError(
                "--max-duration auto with --accum-grad would make the batch depend on the hardware",
                "Drop --accum-grad, and set the batch with --batch-duration",
            )

    @property
    def manifest_dirs(self) -> dict[str, Path]:
        return self.mix.manifest_dirs(self.manifest_dir)

    @property
    def cache_bytes(self) -> int:
        return 0 if self.on_the_fly_feats else int(self.feature_cache_gb * 1e9)

    def finds_max_duration(self, device_type: str) -> bool:
        """With --accum-grad the cap also sets the batch, which must not follow the hardware."""
        is_default = self.max_duration is None and not self.accum_grad
        return self.max_duration == "auto" or (is_default and device_type == "cuda")

    def run_dir(self, stage: str) -> Path:
        return self.exp_dir or Path("exp") / stage


class StageSettings(Protocol):
    """A stage's settings are a dataclass with at least these groups of flags."""

    @property
    def training(self) -> TrainingSettings: ...

    @property
    def encoder(self) -> EncoderSettings: ...


@dataclass(frozen=True)
class DurationSettings:
    min_utterance_duration: float | None = option(None, "drop shorter cuts, in seconds", "data", at_least=0)
    max_utterance_duration: float | None = option(None, "drop longer cuts, in seconds", "data", above=0)
    min_keep_size: int | None = option(None, "--min-utterance-duration in samples", "data", at_least=0)
    max_keep_size: int | None = option(None, "--max-utterance-duration in samples", "data", above=0)

    def limits_s(self, floor_s: float, default_max_s: float = math.inf) -> tuple[float, float]:
        low_s = max(self.min_utterance_duration or (self.min_keep_size or 0) / SAMPLE_RATE, floor_s)
        return low_s, self.max_utterance_duration or (self.max_keep_size or 0) / SAMPLE_RATE or default_max_s


@dataclass(frozen=True)
class FreezeSettings:
    """For a stage that may start from a pretrained encoder."""

    encoder_lr_scale: float | None = option(
        None, "the encoder's rate over the heads' (default: the preset's)", "schedule", above=0
    )
    freeze_encoder_updates: int | None = option(
        None, "first updates in which only the heads learn (default: a share of the run)", "schedule", at_least=0
    )


@dataclass(frozen=True)
class MaskSettings:
    """Each default is the stage's own, for the model's size."""

    mask_prob: float | None = option(None, "spans per frame, times their length", "masks", at_least=0, at_most=1)
    mask_length: int | None = option(None, "frames in a span", "masks", at_least=1)
    mask_channel_prob: float | None = option(None, "the same for channels", "masks", at_least=0, at_most=1)
    mask_channel_length: int | None = option(None, "channels in a span", "masks", at_least=1)
    spectral_jitter: float | None = option(
        None, "strength of the random warp, gain and tilt of each filterbank", "masks", at_least=0, at_most=3
    )
    frequency_masks: int | None = option(None, "bands of each filterbank that are hidden", "masks", at_least=0)

    def over(self, defaults: AugmentConfig) -> AugmentConfig:
        return replace(defaults, **{name: value for name, value in asdict(self).items() if value is not None})
