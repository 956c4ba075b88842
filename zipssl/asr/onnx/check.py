"""Compare exported files with their model: their outputs in onnxruntime, and their text in sherpa-onnx."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torch.nn import functional

from zipssl.asr import scoring
from zipssl.asr.heads.lattice import length_mask
from zipssl.asr.heads.transducer import NO_TOKEN
from zipssl.asr.loading import SavedModel
from zipssl.asr.model import AsrModel
from zipssl.asr.onnx.graphs import head_output
from zipssl.asr.onnx.plan import SUFFIXES, TOKENS_FILE, WAVEFORM_CTC, Bundle, Precision
from zipssl.asr.onnx.streaming import StepGraph, samples_of_whole_steps, tail_padding_s
from zipssl.asr.recognizer import DEFAULT_BATCH_S, Recognizer
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.tokens import BLANK_ID
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.data.waveforms import encoder_inputs
from zipssl.errors import UserError
from zipssl.messages import format_count, warn
from zipssl.models.shapes import round_up
from zipssl.models.steps import EncoderSteps

# Differences are root mean squares, relative to the spread of the true output.
FP32_TOLERANCE = 1e-3
INT8_TOLERANCE = 0.2
# Rounding can change the text of a few clips. A wrong token table or graph changes most of them.
_MAX_DIFFERING_SHARE = 1 / 3
_REMEDY = "Nothing was written. Upgrade torch, onnx, onnxscript and onnxruntime, and report it if it happens again."
_PROBE_DURATIONS_S = (0.06, 0.37, 0.9, 1.63, 2.5, 4.21)  # All differ from the traced length.

Case = tuple[str, list[Tensor], Tensor, Tensor | None]  # A graph, its inputs, its output, and that output's lengths.


def probe_clips() -> list[np.ndarray]:
    """Syllable-like bursts of a gliding buzz, over faint noise: enough like speech to exercise every layer."""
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
    cases, options = list(_cases(model, bundles)), onnxruntime.SessionOptions()
    steps = model.encoder.in_steps(chunking) if (chunking := bundles[0].chunking) else None
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    for precision, suffix in SUFFIXES.items():
        for graph in dict.fromkeys(case[0] for case in cases):
            name = graph + suffix
            try:
                session = onnxruntime.InferenceSession(folder / name, options, providers=["CPUExecutionProvider"])
                found = np.max([_difference(session, case, steps) for case in cases if case[0] == graph])
            except Exception as error:  # onnxruntime's errors share no other base class.
                raise UserError(f"The exported {name} does not run ({str(error)[:300]}).", _REMEDY) from error
            if not np.isfinite(found) or (precision == "fp32" and found > FP32_TOLERANCE):
                raise UserError(f"The exported {name} differs from the model by {found:.2g} of its output.", _REMEDY)
            differences[name] = float(found)
    return differences


@torch.no_grad()
def _cases(model: AsrModel, bundles: Sequence[Bundle]) -> Iterator[Case]:
    clips, chunking = probe_clips(), bundles[0].chunking
    encoder = model.encoder.with_chunking(chunking or model.encoder.chunking)
    alone = [[clip] for clip in clips]
    for batch in alone if WAVEFORM_CTC in bundles else [*alone, clips]:
        inputs = encoder_inputs(batch, model.encoder.config.input_spec)
        if chunking:  # A streaming graph takes no lengths, and must equal the masked pass on whole steps.
            steps = model.encoder.in_steps(chunking)
            num_frames = round_up(inputs[0].shape[1], steps.shift) + steps.window - steps.shift
            padded = functional.pad(inputs[0], (0, 0, 0, num_frames - inputs[0].shape[1]))
            inputs = padded, torch.full_like(inputs[1], num_frames)
        frames, lengths, _ = encoder(*inputs)
        for bundle in bundles:
            yield bundle.graphs[0], list(inputs), head_output(model, bundle, frames), lengths
    if any(bundle.head == "transducer" for bundle in bundles):
        head = model.transducer
        projected = head.encoder_proj(frames[-1])
        shape, generator = (len(projected), head.context_size), torch.Generator().manual_seed(0)
        contexts = torch.randint(head.vocab_size, shape, generator=generator)
        contexts[0, :-1], contexts[0, -1] = NO_TOKEN, BLANK_ID
        for rows in (1, len(contexts)):
            predicted = head.predict(contexts[:rows])
            yield "decoder", [contexts[:rows]], predicted, None
            yield "joiner", [projected[:rows], predicted], head.join(projected[:rows] + predicted), None


def _difference(session: onnxruntime.InferenceSession, case: Case, steps: EncoderSteps | None) -> float:
    _, inputs, wanted, lengths = case
    if steps and lengths is not None:
        found, found_lengths = _run_steps(session, inputs[0], steps), []
        wanted = wanted[:, : found.shape[1]]  # without what the last step only looked ahead to
    else:
        feed = {port.name: tensor.numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=False)}
        found, *found_lengths = map(torch.from_numpy, session.run(None, feed))
    if found.shape != wanted.shape or any(not np.array_equal(each, np.asarray(lengths)) for each in found_lengths):
        return np.inf
    if lengths is not None:
        valid = length_mask(lengths, wanted.shape[1])
        found, wanted = found[valid], wanted[valid]
    if not wanted.numel():  # a clip too short for a front end with context
        return 0.0
    return float((found - wanted).square().mean().sqrt() / wanted.std().clamp(min=1e-6))


def _run_steps(session: onnxruntime.InferenceSession, features: Tensor, steps: EncoderSteps) -> Tensor:
    first, outputs = StepGraph(steps).first_inputs(len(features)), []
    state = [tensor.numpy() for tensor in first.values()][1:]
    for window in features.unfold(1, steps.window, steps.shift).mT.unbind(1):
        output, *state = session.run(None, dict(zip(first, [window.contiguous().numpy(), *state], strict=True)))
        outputs.append(torch.from_numpy(output))
    return torch.cat(outputs, dim=1)


def check_in_sherpa(
    saved: SavedModel, bundle: Bundle, folder: Path, clips: Callable[[], Iterable[np.ndarray]], references: list[str]
) -> dict[str, dict[str, float]]:
    """By precision: how many clips have our text and, given references, the error rates and the speed."""
    chunking = bundle.chunking or saved.model.encoder.chunking
    size, left_context = chunking or (None, None)
    search = SearchSettings(head=bundle.head, chunk_size=size, left_context_frames=left_context)
    recognizer, ours, audio_s = Recognizer(saved, search, "cpu"), [], 0.0
    steps = saved.model.encoder.in_steps(bundle.chunking) if bundle.chunking else None

    def fed_clips() -> Iterable[np.ndarray]:
        return (_with_tail(clip, steps) for clip in clips()) if steps else clips()

    for batch in batches(enumerate(fed_clips()), DEFAULT_BATCH_S):
        waveforms = [samples for _, samples in batch]
        ours += _streamed_texts(recognizer, waveforms) if steps else _whole_texts(recognizer, waveforms)
        audio_s += sum(map(len, waveforms)) / SAMPLE_RATE
    if references and not any(ours):
        warn(f"the {bundle.head} head gives no text on any of these cuts, so equal text proves nothing")
    results: dict[str, dict[str, float]] = {}
    for precision in SUFFIXES:
        texts, seconds = run_sherpa(bundle, precision, folder, fed_clips())
        differing = [pair for pair in zip(texts, ours, strict=True) if _letters(pair[0]) != _letters(pair[1])]
        if precision == "fp32" and len(differing) > _MAX_DIFFERING_SHARE * len(ours):
            raise UserError(
                f"sherpa-onnx gives other text than the {bundle.head} model on {len(differing)} of "
                f"{format_count(len(ours), 'clip')}, such as {differing[0][0][:80]!r} for {differing[0][1][:80]!r}.",
                _REMEDY,
            )
        result: dict[str, float] = {"clips": len(ours), "same_text": len(ours) - len(differing)}
        if references:
            scores = scoring.score(references, texts)
            result |= {"wer": scores["wer"], "cer": scores["cer"], "audio_seconds_per_second": audio_s / seconds}
        results[precision] = result
    return results


def _with_tail(clip: np.ndarray, steps: EncoderSteps) -> np.ndarray:
    """With the silence that the runtime needs, cut to where it and our streams have taken the same steps."""
    length = samples_of_whole_steps(len(clip) + round(tail_padding_s(steps) * SAMPLE_RATE), steps)
    return np.pad(clip, (0, length - len(clip)))


def _whole_texts(recognizer: Recognizer, waveforms: list[np.ndarray]) -> list[str]:
    return [recognizer.tokenizer.decode(best.tokens) for best in recognizer.search(waveforms)]


def _streamed_texts(recognizer: Recognizer, waveforms: list[np.ndarray]) -> list[str]:
    """The last partial results, since the runtime never decodes a last, shorter chunk."""
    pieces = {recognizer.stream(endpoint_silence_s=None, longest_segment_s=None): samples for samples in waveforms}
    return [results[-1].text if results else "" for results in recognizer.accept(pieces).values()]


def run_sherpa(
    bundle: Bundle, precision: Precision, folder: Path, clips: Iterable[np.ndarray]
) -> tuple[list[str], float]:
    """The texts, and the processor time that they took."""
    paths = {key: str(folder / name) for key, name in (bundle.files(precision) | {"tokens": TOKENS_FILE}).items()}
    script = str(Path(__file__).with_name("sherpa.py"))
    command = [sys.executable, "-P", script, bundle.recognizer, bundle.loader, json.dumps(paths)]
    with tempfile.TemporaryFile() as audio:
        for clip in clips:
            np.save(audio, clip)
        audio.seek(0)
        done = subprocess.run(command, stdin=audio, capture_output=True, text=True, errors="replace")
    if done.returncode:
        complaint = f"status {done.returncode}: {' '.join(done.stderr.split())[-300:]}"
        raise UserError(f"sherpa-onnx fails on the {precision} {bundle.head} export ({complaint}).", _REMEDY)
    return json.loads(done.stdout.splitlines()[-1])


def _letters(text: str) -> str:
    """The text without what sherpa-onnx may drop: some spaces, two marks, and bytes that are not UTF-8."""
    return re.sub("SIL|</s>", "", re.sub("[ \ufffd]", "", text))
