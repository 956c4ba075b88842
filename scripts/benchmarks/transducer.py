"""The transducer head's memory with a large vocabulary, and its share of a training step.

python -m scripts.benchmarks.transducer
"""

import resource
import statistics
import sys
import time
from dataclasses import replace

import torch

from scripts.benchmarks.processes import in_own_process
from zipssl.asr.config import HeadSettings
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.asr.heads.transducer import TransducerHead
from zipssl.asr.model import AsrModel
from zipssl.audio.rates import FBANK_HOP_SAMPLES, FRAME_RATE_HZ, NUM_MEL_BINS, SAMPLE_RATE
from zipssl.models.regularisers import Regularisation
from zipssl.models.zipformer.config import PRESETS
from zipssl.processes import tune_for_training
from zipssl.train.hardware import cpu_has_bf16

UTTERANCE_S = 15
TOKENS_PER_S = 4
RATES_HZ = (25, 50)
HEADS = HeadSettings(use_transducer=True, transducer_backend="torch")
SETTLED_CLOCK = 20_000.0  # Every regulariser's schedule has ended, as in most of a run.


def measure(repeats: int = 5) -> dict[str, list[float]]:
    samples = {
        f"transducer_peak_gb_{rate}hz": [in_own_process(peak_gigabytes, rate, start="forkserver")] for rate in RATES_HZ
    }
    return samples | {
        f"transducer_step_share_{rate}hz": in_own_process(step_shares, rate, repeats) for rate in RATES_HZ
    }


def peak_gigabytes(rate_hz: int, vocab_size: int = 6800, audio_s: int = 600) -> float:
    """The whole process's peak, with torch itself, for the forward and backward pass of `base`'s head in fp32."""
    dim, rows, num_frames = PRESETS["base"].output_dim, audio_s // UTTERANCE_S, UTTERANCE_S * rate_hz
    head, frames = TransducerHead(dim, vocab_size, HEADS), torch.randn(rows, num_frames, dim, requires_grad=True)
    simple, pruned = head.losses(frames, _targets(rows, num_frames, vocab_size), Regularisation(SETTLED_CLOCK, 0))
    (simple + pruned).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def step_shares(rate_hz: int, repeats: int, vocab_size: int = 500, audio_s: int = 30) -> list[float]:
    """The head's part of the processor time of `base`'s two passes. The optimiser would only lower it."""
    torch.manual_seed(0)
    tune_for_training()
    model = AsrModel(replace(PRESETS["base"], output_downsampling_factor=FRAME_RATE_HZ // rate_hz), HEADS, vocab_size)
    rows = audio_s // UTTERANCE_S
    fbank = torch.randn(rows, UTTERANCE_S * SAMPLE_RATE // FBANK_HOP_SAMPLES, NUM_MEL_BINS)
    targets, shares = _targets(rows, UTTERANCE_S * rate_hz, vocab_size), []
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bf16())
    for seed in range(repeats + 1):
        now, started = Regularisation(SETTLED_CLOCK, seed), time.process_time()
        with autocast:
            encoded = model.encoder(fbank, torch.full((rows,), fbank.shape[1]), regularisation=now).frames
            frames, head_started = encoded.detach().requires_grad_(), time.process_time()
            simple, pruned = model.transducer.losses(frames, targets, now)
        (simple + pruned).sum().backward()
        head_s = time.process_time() - head_started
        encoded.backward(frames.grad)
        shares.append(head_s / (time.process_time() - started))
    return shares[1:]  # The first pass builds kernels and faults memory in.


def _targets(rows: int, num_frames: int, vocab_size: int) -> Targets:
    tokens = torch.randint(1, vocab_size, (rows, UTTERANCE_S * TOKENS_PER_S))
    return Targets(tokens, torch.full((rows,), tokens.shape[1]), torch.full((rows,), num_frames))


if __name__ == "__main__":
    for key, values in measure().items():
        print(f"{key}: {statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})")
