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
from zipssl.asr.onnx.plan import CTC, SUFFIXES, TRANSDUCER, WAVEFORM_CTC, Bundle
from zipssl.audio.rates import NUM_MEL_BINS, SAMPLE_RATE
from zipssl.data.waveforms import MIN_SPEECH_FBANK_FRAMES

FORMAT_VERSION = 1
OPSET = 18
_TRACED_BATCH, _TRACED_FBANK_FRAMES = 3, 101
_ENCODER_OUTPUTS = {CTC: ("log_probs", "log_probs_len"), TRANSDUCER: ("encoder_out", "encoder_out_lens")}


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
            # With all 8 bits of the weights, the products saturate on x86 processors that lack VNNI.
            quantize_dynamic(graph, int8, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)


def _graphs(model: AsrModel, bundles: Sequence[Bundle]) -> Iterator[tuple[str, onnx.ModelProto, Mapping[str, object]]]:
    def from_waveform(x: Tensor) -> Tensor:  # sherpa-onnx passes one utterance at a time, and no lengths
        return model.ctc(model.encoder(x, torch.full((x.shape[0],), x.shape[1])).frames)

    def from_fbank(x: Tensor, x_lens: Tensor) -> list[Tensor]:  # every bundle's outputs, to trace the encoder only once
        frames, lengths, _ = model.encoder(x, x_lens)
        heads = [model.ctc if bundle == CTC else model.transducer.encoder_proj for bundle in bundles]
        return [output for head in heads for output in (head(frames), lengths * (x_lens >= MIN_SPEECH_FBANK_FRAMES))]

    if WAVEFORM_CTC in bundles:
        yield "model", _trace(model, from_waveform, {"x": torch.zeros(2, SAMPLE_RATE)}, ["log_probs"]), {}
        return
    features = torch.zeros(_TRACED_BATCH, _TRACED_FBANK_FRAMES, NUM_MEL_BINS)
    inputs = {"x": features, "x_lens": torch.full((_TRACED_BATCH,), _TRACED_FBANK_FRAMES)}
    outputs = [name for bundle in bundles for name in _ENCODER_OUTPUTS[bundle]]
    whole = onnx.utils.Extractor(_trace(model, from_fbank, inputs, outputs))
    factor = model.encoder.config.input_spec.fbank_per_frame * model.encoder.config.output_downsampling_factor
    for bundle in bundles:
        metadata = {"model_type": "zipformer2_ctc" if bundle == CTC else "zipformer2", "subsampling_factor": factor}
        yield bundle.graphs[0], whole.extract_model(list(inputs), list(_ENCODER_OUTPUTS[bundle])), metadata
    if TRANSDUCER in bundles:
        head = model.transducer
        contexts = torch.zeros(_TRACED_BATCH, head.context_size, dtype=torch.long)
        decoder = _trace(head, head.predict, {"y": contexts}, ["decoder_out"])
        yield "decoder", decoder, {"vocab_size": head.vocab_size, "context_size": head.context_size}
        halves = {name: torch.zeros(_TRACED_BATCH, head.output.in_features) for name in ("encoder_out", "decoder_out")}
        joiner = _trace(head, lambda frame, predicted: head.join(frame + predicted), halves, ["logit"])
        yield "joiner", joiner, {"joiner_dim": head.output.in_features}


def _trace(
    model: nn.Module, function: Callable[..., object], inputs: Mapping[str, Tensor], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Every input's batch axis is dynamic, and so is the time axis of the audio, "x"."""
    axes = tuple(dict.fromkeys([0, 1] if name == "x" else [0], torch.export.Dim.DYNAMIC) for name in inputs)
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
