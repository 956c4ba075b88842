"""A layer of a Hugging Face speech model as features: wav2vec 2.0, HuBERT, WavLM, w2v-BERT, Whisper and their like."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from kmeans.features import FeatureExtractor, Waveform
from kmeans.settings import KmeansSettings
from kmeans.teacher import Teacher, check_layer
from zipssl.audio.rates import FRAME_HOP_SAMPLES, FRAME_RATE_HZ, SAMPLE_RATE
from zipssl.data.read_ahead import count_threads
from zipssl.devices import upload
from zipssl.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, SequenceFeatureExtractor

ModelInputs = dict[str, Tensor]

_REMEDY = "Give a checkpoint file, or the name or folder of a speech model such as facebook/hubert-base-ls960"
_MIN_SAMPLES = 4 * FRAME_HOP_SAMPLES  # some preprocessors divide by the variance over frames
# Given a mask, these zero the padding before their one positional convolution, and never attend to it. Padding leaks
# into other models that take a mask: data2vec stacks such convolutions, and the Conformer has one in each layer.
_PADDABLE_WAVEFORM_MODELS = ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")
_PADDABLE_FEATURE_MODELS = ("wav2vec2-bert",)  # its convolutions are causal


def huggingface_extractor(name: str, layer: int | None, settings: KmeansSettings) -> FeatureExtractor:
    model, preprocessor, layers = _load(name)
    layer = (len(layers) + 1) // 2 if layer is None else layer
    check_layer(layer, 1, len(layers), name)
    del layers[layer:]
    teacher = Teacher(model, "huggingface", name, layer, settings)

    # A hook sees the layer's own output, before any final norm that the shortened model would apply to it.
    outputs: list[Tensor] = []
    layers[-1].register_forward_hook(lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple) else out))

    def preprocess(samples: Waveform) -> ModelInputs:
        """One cut at a time, since some preprocessors would normalise over a batch's padding."""
        padded = np.pad(samples, (0, max(0, _MIN_SAMPLES - len(samples))))
        return dict(preprocessor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt"))

    def run(inputs: ModelInputs) -> Tensor:
        with teacher.inference():
            model(**{name: upload(tensor, teacher.device) for name, tensor in inputs.items()})
        return outputs.pop()

    num_frames, width = run(preprocess(np.zeros(SAMPLE_RATE, dtype=np.float32)))[0].shape
    window_s = getattr(preprocessor, "chunk_length", 1)  # Whisper pads every input to 30 s
    if abs((rate_hz := num_frames / window_s) - FRAME_RATE_HZ) > 2:
        raise UserError(f"{name} gives about {rate_hz:.0f} frames a second, and must give {FRAME_RATE_HZ}", _REMEDY)

    def encode_each(batch: Sequence[Waveform]) -> list[Tensor]:
        return [run(preprocess(samples))[0, : len(samples) // FRAME_HOP_SAMPLES] for samples in batch]

    if not teacher.on_gpu:  # a CPU gains nothing from batches
        return replace(teacher.extractor(encode_each, FRAME_RATE_HZ, width, remove_mean=False), batch_samples=0)
    collator, max_cuts = _Collator(model), max(1, teacher.batch_samples // (window_s * SAMPLE_RATE))

    def encode_batch(batch: Sequence[Waveform]) -> list[Tensor]:
        with ThreadPoolExecutor(count_threads()) as pool:
            cuts = list(pool.map(preprocess, batch))
        rows = {}
        for indices in collator.group(cuts, max_cuts):
            inputs, lengths = collator.collate([cuts[index] for index in indices])
            for index, row, length in zip(indices, run(inputs), lengths, strict=True):
                rows[index] = row[:length][: len(batch[index]) // FRAME_HOP_SAMPLES]
        return [rows[index] for index in range(len(batch))]

    return teacher.extractor(encode_batch, FRAME_RATE_HZ, width, remove_mean=False)


class _Collator:
    """Batches cuts without changing their features. Only models that are known to ignore padding are padded."""

    def __init__(self, model: "PreTrainedModel") -> None:
        config, self._input_name = model.config, model.main_input_name
        self._convolutions: list[tuple[int, int]] = []  # kernels and strides
        self._norm: _UnpaddedGroupNorm | None = None
        self._may_pad = config.model_type in _PADDABLE_FEATURE_MODELS
        if config.model_type in _PADDABLE_WAVEFORM_MODELS and not getattr(config, "conv_pos_batch_norm", False):
            self._may_pad = True
            self._convolutions = list(zip(config.conv_kernel, config.conv_stride, strict=True))
            if config.feat_extract_norm == "group":
                first = model.feature_extractor.conv_layers[0]
                first.layer_norm = self._norm = _UnpaddedGroupNorm(first.layer_norm)

    def group(self, cuts: Sequence[ModelInputs], max_cuts: int) -> list[list[int]]:
        """The indices of each batch's cuts. Without padding, only inputs of one shape go together."""
        groups: dict[object, list[int]] = {}
        for index, cut in enumerate(cuts):
            groups.setdefault(self._may_pad or cut[self._input_name].shape, []).append(index)
        return [group[i : i + max_cuts] for group in groups.values() for i in range(0, len(group), max_cuts)]

    def collate(self, cuts: Sequence[ModelInputs]) -> tuple[ModelInputs, Sequence[int | None]]:
        """The inputs for the model's next call, and each cut's number of output frames (None for all)."""
        inputs = {name: pad_sequence([cut[name][0] for cut in cuts], batch_first=True) for name in cuts[0]}
        if not self._may_pad:
            return inputs, [None] * len(cuts)
        lengths = torch.tensor([cut[self._input_name].shape[1] for cut in cuts])
        inputs.setdefault("attention_mask", (torch.arange(int(lengths.max())) < lengths[:, None]).int())
        for index, (kernel, stride) in enumerate(self._convolutions):
            lengths = (lengths - kernel) // stride + 1
            if index == 0 and self._norm:
                self._norm.lengths = lengths.tolist()
        return inputs, lengths.tolist()


class _UnpaddedGroupNorm(nn.Module):
    """Wraps the group norm of base-sized models, whose statistics over time would include the padding."""

    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.lengths: list[int] = []

    def forward(self, x: Tensor) -> Tensor:
        for row, length in zip(x, self.lengths, strict=True):
            row[:, :length] = self.norm(row[None, :, :length])[0]
        return x


def _load(name: str) -> tuple["PreTrainedModel", "SequenceFeatureExtractor", nn.ModuleList]:
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"{name} is not a checkpoint file, and a Hugging Face teacher needs the transformers package",
            "Check the path, or run `pip install transformers`",
        ) from None
    # Otherwise it warns about the weights of the output layer, which a teacher does not use.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        preprocessor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        model, loading = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    except Exception as error:  # The hub client, each file format and each model raise types of their own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load {name} as a Hugging Face speech model: {reason}", _REMEDY) from error
    if missing := sorted(key for key in loading["missing_keys"] if "masked_spec_embed" not in key):
        raise UserError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}", _REMEDY)
    model = (model.get_encoder() if model.config.is_encoder_decoder else model).float().eval()
    if hasattr(model, "masked_spec_embed"):
        model.masked_spec_embed.data.zero_()  # Unused, but random if the file lacks it, which would change the hash.
    layers = getattr(getattr(model, "encoder", model), "layers", None)
    if not isinstance(layers, nn.ModuleList) or getattr(preprocessor, "sampling_rate", None) != SAMPLE_RATE:
        raise UserError(f"{name} is not a layered encoder of 16 kHz speech", _REMEDY)
    return model, preprocessor, layers
