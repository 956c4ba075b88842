"""Compare exported graphs, run by onnxruntime, with the model that they came from."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from zipssl.asr.heads.lattice import length_mask
from zipssl.asr.heads.transducer import NO_TOKEN
from zipssl.asr.model import AsrModel
from zipssl.asr.onnx.plan import PRECISIONS, TRANSDUCER, WAVEFORM_CTC, Bundle, file_name
from zipssl.asr.tokens import BLANK_ID
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.waveforms import encoder_inputs
from zipssl.errors import UserError

# Differences are root mean squares, relative to the spread of the true output.
FP32_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.2
REMEDY = "Nothing was written. Upgrade torch, onnx, onnxscript and onnxruntime, and report it if it happens again."
_PROBE_DURATIONS_S = (0.06, 0.37, 0.9, 1.63, 2.5, 4.21)  # None is the traced length.

Case = tuple[str, list[Tensor], Tensor, Tensor | None]  # A graph, its inputs, its output, and that output's lengths.


def probe_clips() -> list[np.ndarray]:
    """Syllable-like bursts of a gliding buzz, over faint noise: near enough to speech to stir every layer."""
    generator, clips = np.random.default_rng(0), []
    for duration_s in _PROBE_DURATIONS_S:
        time_s = np.arange(round(duration_s * SAMPLE_RATE)) / SAMPLE_RATE
        phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(5 * time_s)) / SAMPLE_RATE
        buzz = sum(np.sin(k * phase) * np.sin(generator.uniform(2, 12) * time_s + k) ** 4 / k for k in range(1, 25))
        clips.append(0.1 * buzz * np.sin(9 * time_s) ** 2 + 0.003 * generator.standard_normal(len(time_s)))
    return [clip.astype(np.float32) for clip in clips]


def check_graphs(model: AsrModel, bundles: Sequence[Bundle], folder: Path) -> dict[str, float]:
    """Each file's largest difference. An fp32 file must agree; an int8 one must run and give finite values."""
    differences: dict[str, float] = {}
    cases = list(_cases(model, bundles))
    for precision in PRECISIONS:
        for graph in dict.fromkeys(case[0] for case in cases):
            name = file_name(graph, precision)
            try:
                session = _open(folder / name)
                found = np.max([_difference(session, case) for case in cases if case[0] == graph])
            except Exception as error:  # onnxruntime's errors share no other base class.
                raise UserError(f"The exported {name} does not run ({str(error)[:300]}).", REMEDY) from error
            if not np.isfinite(found) or (precision == "fp32" and found > FP32_TOLERANCE):
                raise UserError(f"The exported {name} differs from the model by {found:.2g} of its output.", REMEDY)
            differences[name] = float(found)
    return differences


@torch.no_grad()
def _cases(model: AsrModel, bundles: Sequence[Bundle]) -> Iterator[Case]:
    clips = probe_clips()
    alone = [[clip] for clip in clips]
    for batch in alone if WAVEFORM_CTC in bundles else [*alone, clips]:
        inputs = encoder_inputs(batch, model.encoder.config.input_spec)
        frames, lengths, _ = model.encoder(*inputs)
        for bundle in bundles:
            output = model.transducer.encoder_proj(frames) if bundle == TRANSDUCER else model.ctc(frames)
            yield bundle.graphs[0], list(inputs), output, lengths
    if TRANSDUCER in bundles:
        head = model.transducer
        projected = head.encoder_proj(frames[-1])
        shape, generator = (len(projected), head.context_size), torch.Generator().manual_seed(0)
        contexts = torch.randint(head.vocab_size, shape, generator=generator)
        contexts[0, :-1], contexts[0, -1] = NO_TOKEN, BLANK_ID
        for rows in (1, len(contexts)):
            predicted = head.predict(contexts[:rows])
            yield "decoder", [contexts[:rows]], predicted, None
            yield "joiner", [projected[:rows], predicted], head.join(projected[:rows] + predicted), None


def _open(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _difference(session: onnxruntime.InferenceSession, case: Case) -> float:
    _, inputs, wanted, lengths = case
    feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=False)}
    found, *found_lengths = map(torch.from_numpy, session.run(None, feed))
    if found.shape != wanted.shape or any(not np.array_equal(each, np.asarray(lengths)) for each in found_lengths):
        return np.inf
    if lengths is not None:
        valid = length_mask(lengths, wanted.shape[1])
        found, wanted = found[valid], wanted[valid]
    return float((found - wanted).square().mean().sqrt() / wanted.std().clamp(min=1e-6))
