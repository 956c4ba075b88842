"""The modules that become ONNX graphs, and their conversion. Inputs and outputs have icefall's names and order."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import Tensor, nn

from zipssl.asr.heads.transducer import TransducerHead
from zipssl.asr.model import AsrModel
from zipssl.asr.onnx.plan import CTC, TRANSDUCER, WAVEFORM_CTC, Bundle, file_name
from zipssl.audio.rates import NUM_MEL_BINS, SAMPLE_RATE
from zipssl.data.waveforms import MIN_SPEECH_FBANK_FRAMES

FORMAT_VERSION = 1
OPSET = 18
_TRACED_BATCH, _TRACED_FBANK_FRAMES = 3, 101
_ENCODER_OUTPUTS = {CTC: ("log_probs", "log_probs_len"), TRANSDUCER: ("encoder_out", "encoder_out_lens")}


class FbankGraph(nn.Module):
    """The encoder with the outputs of every bundle, so that a joint model is traced only once."""

    def __init__(self, model: AsrModel, bundles: Sequence[Bundle]) -> None:
        super().__init__()
        self.model, self.bundles = model, bundles

    def forward(self, x: Tensor, x_lens: Tensor) -> tuple[Tensor, ...]:
        frames, lengths, _ = self.model.encoder(x, x_lens)
        outputs: list[Tensor] = []
        for bundle in self.bundles:
            project = self.model.ctc if bundle == CTC else self.model.transducer.encoder_proj
            outputs += [project(frames), lengths * (x_lens >= MIN_SPEECH_FBANK_FRAMES)]
        return tuple(outputs)


class WaveformGraph(nn.Module):
    """The runtime gives no lengths here, and so passes one utterance at a time."""

    def __init__(self, model: AsrModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.ctc(self.model.encoder(x, torch.full((x.shape[0],), x.shape[1])).frames)


class DecoderGraph(nn.Module):
    def __init__(self, head: TransducerHead) -> None:
        super().__init__()
        self.head = head

    def forward(self, y: Tensor) -> Tensor:
        return self.head.predict(y)


class JoinerGraph(nn.Module):
    def __init__(self, head: TransducerHead) -> None:
        super().__init__()
        self.head = head

    def forward(self, encoder_out: Tensor, decoder_out: Tensor) -> Tensor:
        return self.head.join(encoder_out + decoder_out)


def write_graphs(model: AsrModel, bundles: Sequence[Bundle], folder: Path) -> None:
    """Write each graph of the bundles in fp32 and in int8."""
    with _quiet():
        for name, graph, metadata in _graphs(model, bundles):
            # The quantiser transposes weights and then trips over their declared shapes. Runtimes infer them anyway.
            del graph.graph.value_info[:]
            for node in graph.graph.node:
                del node.metadata_props[:]  # Stack traces, with the paths of the machine that exported.
            metadata = {**metadata, "version": FORMAT_VERSION, "model_author": "zipssl"}
            onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
            fp32, int8 = folder / file_name(name, "fp32"), folder / file_name(name, "int8")
            onnx.save(graph, fp32)
            # With all 8 bits of the weights, the products saturate on x86 processors that lack VNNI.
            quantize_dynamic(graph, int8, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)


def _graphs(model: AsrModel, bundles: Sequence[Bundle]) -> Iterator[tuple[str, onnx.ModelProto, Mapping[str, object]]]:
    if WAVEFORM_CTC in bundles:
        yield "model", _trace(WaveformGraph(model), {"x": torch.zeros(2, SAMPLE_RATE)}, ["log_probs"], True), {}
        return
    inputs = {
        "x": torch.zeros(_TRACED_BATCH, _TRACED_FBANK_FRAMES, NUM_MEL_BINS),
        "x_lens": torch.full((_TRACED_BATCH,), _TRACED_FBANK_FRAMES),
    }
    outputs = [name for bundle in bundles for name in _ENCODER_OUTPUTS[bundle]]
    whole = onnx.utils.Extractor(_trace(FbankGraph(model, bundles), inputs, outputs, True))
    factor = model.encoder.config.input_spec.fbank_per_frame * model.encoder.config.output_downsampling_factor
    for bundle in bundles:
        metadata = {"model_type": "zipformer2_ctc" if bundle == CTC else "zipformer2", "subsampling_factor": factor}
        yield bundle.graphs[0], whole.extract_model(list(inputs), list(_ENCODER_OUTPUTS[bundle])), metadata
    if TRANSDUCER in bundles:
        head = model.transducer
        contexts = torch.zeros(_TRACED_BATCH, head.context_size, dtype=torch.long)
        decoder = _trace(DecoderGraph(head), {"y": contexts}, ["decoder_out"])
        yield "decoder", decoder, {"vocab_size": head.vocab_size, "context_size": head.context_size}
        halves = {name: torch.zeros(_TRACED_BATCH, head.output.in_features) for name in ("encoder_out", "decoder_out")}
        yield "joiner", _trace(JoinerGraph(head), halves, ["logit"]), {"joiner_dim": head.output.in_features}


def _trace(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], has_time: bool = False
) -> onnx.ModelProto:
    """The batch axis stays free, and with `has_time` the second axis too."""
    free = torch.export.Dim.DYNAMIC
    program = torch.onnx.export(
        module.eval(),
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=[dict.fromkeys(range(min(1 + has_time, tensor.ndim)), free) for tensor in inputs.values()],
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    return program.model_proto


@contextmanager
def _quiet() -> Iterator[None]:
    """The converters give advice on their own workings, which no user can act on. Our checks judge the result."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
