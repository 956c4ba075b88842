"""Whether a stream's memory and time per chunk stay flat over an hour."""

import mmap
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from zipssl.asr.config import HeadSettings
from zipssl.asr.loading import SavedModel
from zipssl.asr.model import AsrModel
from zipssl.asr.onnx.check import probe_clips
from zipssl.asr.recognizer import Recognizer
from zipssl.asr.record import AsrRecord
from zipssl.asr.search.settings import SearchSettings
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import build_tokenizer
from zipssl.models.zipformer.config import PRESETS

RATE, PIECES_PER_MINUTE, MINUTES = 8000, 600, 60
_COMPARED_MINUTES = 10


def measure() -> dict[str, list[float]]:
    """Each minute's processor time, early and late, and the growth in resident memory after the first minute.

    The encoder has one layer, so that it hides no growth elsewhere. Its random weights never fall silent.
    """
    torch.manual_seed(0)
    sizes = {name: getattr(PRESETS["tiny"], name)[:1] for name in PRESETS["tiny"].per_stack}
    config = replace(PRESETS["tiny"], causal=True, output_downsampling_factor=2, **sizes)
    record = AsrRecord(HeadSettings(), build_tokenizer(["a few letters"]), Normalisation(), typical_duration_s=10.0)
    saved = SavedModel(Path(), AsrModel(config, record.heads, record.tokenizer.vocab_size).eval(), record)
    stream = Recognizer(saved, SearchSettings(decoding_method="beam_search"), "cpu").stream(RATE)
    pieces = np.split(np.resize(probe_clips()[-1], 60 * RATE), PIECES_PER_MINUTE)
    seconds, resident_mb = [], []
    for _ in range(MINUTES):
        started = time.process_time()
        for piece in pieces:
            stream.accept(piece)
        seconds.append(time.process_time() - started)
        resident_mb.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6)
    return {
        "stream_early_minute_s": seconds[1 : 1 + _COMPARED_MINUTES],
        "stream_late_minute_s": seconds[-_COMPARED_MINUTES:],
        "stream_growth_mb": [max(resident_mb) - resident_mb[0]],
    }
