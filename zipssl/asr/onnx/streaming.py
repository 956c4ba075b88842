"""An encoder's step with the inputs, outputs and metadata that sherpa-onnx's OnlineRecognizer demands."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zipssl.audio.rates import FBANK_HOP_SAMPLES, NUM_MEL_BINS, SAMPLE_RATE
from zipssl.models.steps import EncoderSteps, State


class _Layout(NamedTuple):
    """How one of our caches (N, frames, channels) lies in icefall's export."""

    batch_axis: int
    to_icefall: Callable[[Tensor], Tensor]
    from_icefall: Callable[[Tensor], Tensor]


_TIME_FIRST = _Layout(1, lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1))
_ONE_HEAD = _Layout(1, lambda x: x[None], lambda x: x.squeeze(0))
_TIME_LAST = _Layout(0, lambda x: x.mT, lambda x: x.mT)
_LAYER_CACHES = {"key": _TIME_FIRST, "nonlin_attn": _ONE_HEAD, "val1": _TIME_FIRST, "val2": _TIME_FIRST}
_LAYER_CACHES |= {"conv1": _TIME_LAST, "conv2": _TIME_LAST}
_EMBED_STATE_SHAPE = (128, 3, 19)  # The runtime always passes this, so a front end without a cache hands it back.


class StepGraph:
    def __init__(self, steps: EncoderSteps) -> None:
        self._steps = steps
        layers = range(sum(steps.stack_sizes()["num_encoder_layers"]))
        self._layouts = {f"cached_{name}_{layer}": each for layer in layers for name, each in _LAYER_CACHES.items()}
        self.batch_axes = {name: layout.batch_axis for name, layout in self._layouts.items()}
        self.batch_axes |= {"embed_states": 0, "processed_lens": 0}

    def first_inputs(self, batch_size: int) -> dict[str, Tensor]:
        *caches, _, frames_done = self._steps.initial_state(batch_size)
        state = self._to_icefall([*caches, torch.zeros(batch_size, *_EMBED_STATE_SHAPE), frames_done])
        named = {name: tensor.contiguous() for name, tensor in zip(self.batch_axes, state, strict=True)}
        return {"x": torch.zeros(batch_size, self._steps.window, NUM_MEL_BINS), **named}

    def __call__(self, x: Tensor, state: Sequence[Tensor]) -> tuple[Tensor, State]:
        caches = [layout.from_icefall(cache) for layout, cache in zip(self._layouts.values(), state[:-2], strict=True)]
        frames, new_state = self._steps(x, None, [*caches, *state[-2:]])
        return frames, self._to_icefall(new_state)

    def metadata(self) -> dict[str, object]:
        sizes = {name: ",".join(map(str, values)) for name, values in self._steps.stack_sizes().items()}
        return {"model_type": "zipformer2", "T": self._steps.window, "decode_chunk_len": self._steps.shift, **sizes}

    def _to_icefall(self, state: State) -> State:
        pairs = zip(self._layouts.values(), state[:-2], strict=True)
        return [*(layout.to_icefall(cache) for layout, cache in pairs), *state[-2:]]


def tail_padding_s(steps: EncoderSteps) -> float:
    """The silence after which the runtime has decoded all the audio, and at least a chunk more for late tokens."""
    return (steps.window + steps.shift + 1) * FBANK_HOP_SAMPLES / SAMPLE_RATE


def samples_of_whole_steps(num_samples: int, steps: EncoderSteps) -> int:
    """The most samples, of so many, that the runtime uses. It takes a step only with one frame to spare."""
    num_frames = (num_samples + FBANK_HOP_SAMPLES // 2) // FBANK_HOP_SAMPLES
    return (num_frames - (num_frames - steps.window - 1) % steps.shift) * FBANK_HOP_SAMPLES
