"""Trace a model into ONNX graphs. Inputs and outputs have icefall's names and order."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

from zipssl.asr.model import AsrModel
from zipssl.asr.onnx.plan import SUFFIXES, WAVEFORM_CTC, Bundle
from zipssl.asr.onnx.streaming import StepGraph
from zipssl.audio.rates import NUM_MEL_BINS, SAMPLE_RATE
from zipssl.data.waveforms import MIN_SPEECH_FBANK_FRAMES

FORMAT_VERSION = 1
OPSET = 18
_TRACED_BATCH, _TRACED_FBANK_FRAMES = 3, 101
_ENCODER_OUTPUTS = {"ctc": ("log_probs", "log_probs_len"), "transducer": ("encoder_out", "encoder_out_lens")}

_Graph = tuple[str, onnx.ModelProto, Mapping[str, object]]  # A file's stem, its graph and its metadata.


class _Exportable(nn.Module):
    """The exporter takes only modules, so this makes one of a function that uses `model`'s weights."""

    def __init__(self, model: nn.Module, function: Callable[..., object]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: Sequence[Tensor]) -> object:  # torch 2.9 fails to export `*inputs`
        return self.function(*inputs)


def write_graphs(model: AsrModel, bundles: Sequence[Bundle], folder: Path) -> None:
    """Write each graph of the bundles in fp32 and in int8."""
    # No user can act on the converters' warnings, and the files are checked afterwards.
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        for name, graph, metadata in _graphs(model, bundles):
            # The quantiser transposes weights, and then fails on their declared shapes. Runtimes can infer shapes.
            del graph.graph.value_info[:]
            for node in graph.graph.node:
                del node.metadata_props[:]  # Stack traces, with the paths of the machine that exported.
            metadata = {**metadata, "version": FORMAT_VERSION, "model_author": "zipssl"}
            onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
            fp32, int8 = (folder / (name + suffix) for suffix in SUFFIXES.values())
            onnx.save(graph, fp32)
            quantize_dynamic(
                graph,
                int8,
                ["MatMul"],
                per_channel=True,
                reduce_range=True,  # With all 8 bits of the weights, the products saturate on x86 without VNNI.
                weight_type=QuantType.QInt8,
                nodes_to_exclude=_unfit_for_int8(graph.graph),
            )


def _unfit_for_int8(graph: onnx.GraphProto) -> list[str]:
    """Nodes that a runtime computes once, as it loads, and products with a constant for each head, which it refuses.

    A streaming graph has both, since its positions never change.
    """
    varying, unfit = {port.name for port in graph.input}, []
    stacked = {tensor.name for tensor in graph.initializer if len(tensor.dims) > 2}
    for node in graph.node:
        is_constant = varying.isdisjoint(node.input)
        varying.update([] if is_constant else node.output)
        if is_constant or not stacked.isdisjoint(node.input):
            unfit.append(node.name)
    return unfit


def _graphs(model: AsrModel, bundles: Sequence[Bundle]) -> Iterator[_Graph]:
    """The encoder is traced only once, with every bundle's outputs."""

    def from_waveform(x: Tensor) -> Tensor:  # sherpa-onnx passes one utterance at a time, and no lengths
        return model.ctc(model.encoder(x, torch.full((x.shape[0],), x.shape[1])).frames)

    if WAVEFORM_CTC in bundles:
        inputs = {"x": torch.zeros(2, SAMPLE_RATE)}
        yield "model", _trace(model, from_waveform, inputs, ["log_probs"], {"x": [0, 1]}), {}
        return
    yield from _streaming_encoders(model, bundles) if bundles[0].chunking else _offline_encoders(model, bundles)
    if any(bundle.head == "transducer" for bundle in bundles):
        head = model.transducer
        contexts = torch.zeros(_TRACED_BATCH, head.context_size, dtype=torch.long)
        decoder = _trace(head, head.predict, {"y": contexts}, ["decoder_out"])
        yield "decoder", decoder, {"vocab_size": head.vocab_size, "context_size": head.context_size}
        halves = {name: torch.zeros(_TRACED_BATCH, head.output.in_features) for name in ("encoder_out", "decoder_out")}
        joiner = _trace(head, lambda frame, predicted: head.join(frame + predicted), halves, ["logit"])
        yield "joiner", joiner, {"joiner_dim": head.output.in_features}


def head_output(model: AsrModel, bundle: Bundle, frames: Tensor) -> Tensor:
    """What the bundle's first graph makes of the encoder's frames."""
    return model.ctc(frames) if bundle.head == "ctc" else model.transducer.encoder_proj(frames)


def _offline_encoders(model: AsrModel, bundles: Sequence[Bundle]) -> Iterator[_Graph]:
    def from_fbank(x: Tensor, x_lens: Tensor) -> list[Tensor]:
        frames, lengths, _ = model.encoder(x, x_lens)
        is_speech = x_lens >= MIN_SPEECH_FBANK_FRAMES
        return [output for each in bundles for output in (head_output(model, each, frames), lengths * is_speech)]

    features = torch.zeros(_TRACED_BATCH, _TRACED_FBANK_FRAMES, NUM_MEL_BINS)
    inputs = {"x": features, "x_lens": torch.full((_TRACED_BATCH,), _TRACED_FBANK_FRAMES)}
    outputs = [name for bundle in bundles for name in _ENCODER_OUTPUTS[bundle.head]]
    whole = onnx.utils.Extractor(_trace(model, from_fbank, inputs, outputs, {"x": [0, 1]}))
    factor = model.encoder.config.input_spec.fbank_per_frame * model.encoder.config.output_downsampling_factor
    for bundle in bundles:
        model_type = "zipformer2_ctc" if bundle.head == "ctc" else "zipformer2"
        graph = whole.extract_model(list(inputs), list(_ENCODER_OUTPUTS[bundle.head]))
        yield bundle.graphs[0], graph, {"model_type": model_type, "subsampling_factor": factor}


def _streaming_encoders(model: AsrModel, bundles: Sequence[Bundle]) -> Iterator[_Graph]:
    assert bundles[0].chunking is not None
    step = StepGraph(model.encoder.in_steps(bundles[0].chunking))

    def from_window(x: Tensor, *state: Tensor) -> list[Tensor]:
        frames, new_state = step(x, state)
        return [*(head_output(model, bundle, frames) for bundle in bundles), *new_state]

    inputs, new_names = step.first_inputs(_TRACED_BATCH), [f"new_{name}" for name in step.batch_axes]
    outputs = [_ENCODER_OUTPUTS[bundle.head][0] for bundle in bundles]
    axes = {name: [axis] for name, axis in step.batch_axes.items()}
    whole = onnx.utils.Extractor(_trace(model, from_window, inputs, [*outputs, *new_names], axes))
    for bundle, output in zip(bundles, outputs, strict=True):
        yield bundle.graphs[0], whole.extract_model(list(inputs), [output, *new_names]), step.metadata()


def _trace(
    model: nn.Module,
    function: Callable[..., object],
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    dynamic_axes: Mapping[str, Sequence[int]] = {},
) -> onnx.ModelProto:
    """Of an input that `dynamic_axes` leaves out, the first axis is dynamic."""
    axes = tuple(dict.fromkeys(dynamic_axes.get(name, [0]), torch.export.Dim.DYNAMIC) for name in inputs)
    program = torch.onnx.export(
        _Exportable(model, function).eval(),
        (tuple(inputs.values()),),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=(axes,),
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    return program.model_proto
