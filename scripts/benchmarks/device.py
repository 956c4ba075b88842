"""Kernels, memory traffic and waits of an update of `base` on a GPU, counted without one; and the loader's speed."""

import tempfile
from pathlib import Path

import numpy as np

from scripts.benchmarks import loader_core
from scripts.benchmarks.processes import in_own_process
from zipssl.messages import say

# The cap is what `--max-duration auto` finds on a GPU with room to spare. One tick of the clock is one update.
_FLAGS = "--model base --batch-duration 600 --max-duration 900 --ref-duration 600"
_HEADS = {"ctc": "--use-ctc 1", "transducer": "--use-ctc 0 --use-transducer 1"}
_UPDATES, _HEAD_UPDATES = 200, 9
_LAST_CLOCK = 60_000  # past the end of every schedule


def measure(clock: float, source: Path | None) -> dict[str, list[float]]:
    return in_own_process(_count, clock) | loader_core.measure(source)


def _count(clock: float) -> dict[str, list[float]]:
    from scripts.benchmarks.counting.corpus import write_corpus
    from scripts.benchmarks.counting.inductor import compiling_to_counts
    from scripts.benchmarks.counting.updates import UpdateCounter

    # Half of the updates follow the given clock, and are counted. The others go through all the schedules.
    half = _UPDATES // 2
    clocks = [clock + update for update in range(half)] + [0, *np.geomspace(100, _LAST_CLOCK, half - 1)]
    counter = UpdateCounter()
    with tempfile.TemporaryDirectory() as name, compiling_to_counts(counter.counting):
        write_corpus(corpus := Path(name))
        say("compiling and counting pretraining, which takes about 8 minutes")
        updates = counter.count("pretrain", corpus, _FLAGS, clocks)
        by_head = {
            head: counter.count("finetune", corpus, f"{_FLAGS} {flags}", [clock] * _HEAD_UPDATES)
            for head, flags in _HEADS.items()
        }
    samples: dict[str, list[float]] = {}
    for suffix, tallies in {"": updates[:half], **{f"_{head}": each for head, each in by_head.items()}}.items():
        samples[f"device_kernels{suffix}"] = [tally.kernels.total() for tally in tallies]
        samples[f"device_gb{suffix}"] = [tally.bytes.total() / 1e9 for tally in tallies]
        samples[f"device_audio_s{suffix}"] = [tally.audio_s for tally in tallies]
    every = [*updates, *(tally for tallies in by_head.values() for tally in tallies)]
    return samples | {
        "device_kernels_mean": [float(np.mean(samples["device_kernels"]))],
        "device_gb_mean": [float(np.mean(samples["device_gb"]))],
        "device_syncs": [max(tally.syncs for tally in every)],
        "device_recompiles": [sum(tally.compilations for tally in every)],
        "device_products": [tally.products for tally in updates[:half]],
        "device_unaligned_products": [max(tally.unaligned_products for tally in updates)],
    }
