"""A layer of a Hugging Face speech model as features: wav2vec 2.0, HuBERT, WavLM, w2v-BERT, Whisper and their like."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans.extractor import Extractor, Waveform
from kmeans.hub_batches import Batcher, Inputs
from kmeans.recipe import Source
from kmeans.settings import KmeansSettings
from kmeans.teacher import Placement, check_layer, hash_weights, teacher_extractor
from zipssl.audio.rates import FRAME_HOP_SAMPLES, FRAME_RATE_HZ, SAMPLE_RATE
from zipssl.data.read_ahead import count_threads
from zipssl.devices import upload
from zipssl.errors import UserError

_REMEDY = "Give a checkpoint file, or the name or folder of a speech model such as facebook/hubert-base-ls960"
_MIN_SAMPLES = 4 * FRAME_HOP_SAMPLES  # some preprocessors divide by the variance over frames


def hub_extractor(name: str, layer: int | None, settings: KmeansSettings) -> Extractor:
    model, preprocess, layers = _load(name)
    layer = (len(layers) + 1) // 2 if layer is None else layer
    check_layer(layer, 1, len(layers), name)
    del layers[layer:]
    source = Source("huggingface", hash_weights(model.state_dict()), layer, name)
    placement = Placement.choose(settings, model)
    model.to(placement.device)

    # A hook sees the layer's own output, before any final norm that the shortened model would apply to it.
    outputs: list[Tensor] = []
    layers[-1].register_forward_hook(lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple) else out))

    def prepare(samples: Waveform) -> Inputs:
        """A cut at a time, as some preprocessors would normalise over the padding. Whisper's pads by itself."""
        padded = np.pad(samples, (0, max(0, _MIN_SAMPLES - len(samples))))
        return dict(preprocess(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt"))

    def run(inputs: Inputs) -> Tensor:
        with placement.inference():
            model(**{name: upload(tensor, placement.device) for name, tensor in inputs.items()})
        return outputs.pop()

    frames = run(prepare(np.zeros(SAMPLE_RATE, dtype=np.float32)))[0]
    window_s = getattr(preprocess, "chunk_length", 1)
    rate_hz = len(frames) / window_s
    if abs(rate_hz - FRAME_RATE_HZ) > 2:
        raise UserError(f"{name} gives about {rate_hz:.0f} frames a second, and labels need {FRAME_RATE_HZ}", _REMEDY)

    if not placement.on_gpu:  # a CPU gains nothing from a batch

        def encode_each(batch: Sequence[Waveform]) -> list[Tensor]:
            return [run(prepare(samples))[0, : len(samples) // FRAME_HOP_SAMPLES] for samples in batch]

        return teacher_extractor(source, frames.shape[1], encode_each, placement, 0, remove_mean=False)

    batcher, max_cuts = Batcher(model), max(1, placement.batch_samples // (window_s * SAMPLE_RATE))

    def encode_together(batch: Sequence[Waveform]) -> list[Tensor]:
        with ThreadPoolExecutor(count_threads()) as pool:
            cuts = list(pool.map(prepare, batch))
        rows = {}
        for chosen, inputs, lengths in batcher.batches(cuts, max_cuts):
            for index, row, length in zip(chosen, run(inputs), lengths, strict=True):
                rows[index] = row[:length][: len(batch[index]) // FRAME_HOP_SAMPLES]
        return [rows[index] for index in range(len(batch))]

    batch_samples = placement.batch_samples
    return teacher_extractor(source, frames.shape[1], encode_together, placement, batch_samples, remove_mean=False)


def _load(name: str) -> tuple[Any, Any, torch.nn.ModuleList]:
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"{name} is not a checkpoint file, and a Hugging Face teacher needs the transformers package",
            "Check the path, or run `pip install transformers`",
        ) from None
    # It would warn of the output layer, which a teacher does not use.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        preprocess = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        model, loading = transformers.AutoModel.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    except Exception as error:  # The hub client, each file format and each model raise types of their own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"cannot load {name} as a Hugging Face speech model: {reason}", _REMEDY) from error
    if missing := sorted(key for key in loading["missing_keys"] if "masked_spec_embed" not in key):
        raise UserError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}", _REMEDY)
    model = (model.get_encoder() if model.config.is_encoder_decoder else model).float().eval()
    if hasattr(model, "masked_spec_embed"):
        model.masked_spec_embed.data.zero_()  # Unused, and random where the file has none: it would spoil the hash.
    layers = getattr(getattr(model, "encoder", model), "layers", None)
    if not isinstance(layers, torch.nn.ModuleList) or getattr(preprocess, "sampling_rate", None) != SAMPLE_RATE:
        raise UserError(f"{name} is not a layered encoder of 16 kHz speech", _REMEDY)
    return model, preprocess, layers
