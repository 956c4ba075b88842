"""icefall's flags that have no effect here, with the reason. They are accepted with a warning."""

from zipssl.config import flag_names

_REASONS = {
    "the order of the data is fixed by the seed and the corpus, and nothing is dropped": (
        "num-buckets bucketing-sampler shuffle drop-last return-cuts input-strategy"
    ),
    "the corpus is whatever --manifest-dir holds": "full-libri mini-libri",
    "repeating the command resumes the run": "start-batch",
    "local ranks need no port, and torchrun has its own flag": "master-port use-multi-node",
    "audio is always resampled to 16 kHz": "sample-rate",
    "the labels record their own rate and classes": "label-rate num-classes",
    "the waveform front end has k2SSL's convolutions": "conv-feature-layers",
    "masks are spans of one length, which may overlap": (
        "mask-selection mask-other no-mask-overlap mask-min-space mask-channel-selection mask-channel-other "
        "no-mask-channel-overlap mask-channel-min-space"
    ),
    "only frames with a weight in the loss are scored": "skip-masked skip-nomask",
    "long utterances are always cropped at random in pretraining, and never in fine-tuning": "random-crop pad-audio",
    "use `zipssl diagnose`": "print-diagnostics",
    "use --max-duration auto": "sanity-check",
    "it has no effect in icefall either": (
        "dropout-features untie-final-proj required-seq-len-multiple attn-type pos-enc-type"
    ),
    "only fine-tuning uses it": (
        "enable-musan bpe-model use-ctc use-transducer use-attention-decoder decoder-dim joiner-dim context-size "
        "prune-range lm-scale am-scale simple-loss-scale ctc-loss-scale attention-decoder-loss-scale"
    ),
    "only pretraining uses it": ("logit-temp pred-masked-weight pred-nomask-weight loss-weights max-sample-size"),
}


def ignored_flags(settings_class: type) -> dict[str, str]:
    own_flags = flag_names(settings_class)
    reasons = {f"--{name}": reason for reason, names in _REASONS.items() for name in names.split()}
    return {name: reason for name, reason in reasons.items() if name not in own_flags}
