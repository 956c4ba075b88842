"""The real-time factor of `base` in sherpa-onnx on one thread."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from zipssl.asr.config import HeadSettings
from zipssl.asr.model import AsrModel
from zipssl.asr.onnx import check, graphs
from zipssl.asr.onnx.plan import SUFFIXES, TOKENS_FILE, plan_export, token_table
from zipssl.asr.tokens import BLANK
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.models.chunking import Chunking
from zipssl.models.zipformer.config import PRESETS

CHUNKING = Chunking(16, 128)  # 320 ms, icefall's default for export; larger chunks are faster
VOCAB_SIZE = 500
AUDIO_S = 20


def measure(repeats: int = 3) -> dict[str, list[float]]:
    """Processor time over audio time, with the filterbank and a greedy transducer search. The weights are random."""
    torch.manual_seed(0)
    config = replace(PRESETS["base"], causal=True, output_downsampling_factor=2)
    model = AsrModel(config, HeadSettings(use_transducer=True), VOCAB_SIZE).eval().requires_grad_(False)
    bundles, _ = plan_export(config, model.heads.names, CHUNKING)
    clip = np.resize(check.probe_clips()[-1], AUDIO_S * SAMPLE_RATE)
    with tempfile.TemporaryDirectory() as name:
        graphs.write_graphs(model, bundles, Path(name))
        (Path(name) / TOKENS_FILE).write_text(token_table([BLANK, *map(str, range(1, VOCAB_SIZE))]))
        return {
            "stream_rtf" if precision == "int8" else f"stream_rtf_{precision}": [
                check.run_sherpa(bundles[0], precision, Path(name), [clip])[1] / AUDIO_S for _ in range(repeats)
            ]
            for precision in SUFFIXES
        }
