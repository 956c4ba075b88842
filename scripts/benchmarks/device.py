"""Kernels, memory traffic and waits of an update of `base` on a GPU, counted without one; and the loader's speed."""

import tempfile
from pathlib import Path

import numpy as np

from scripts.benchmarks import loader_core
from scripts.benchmarks.processes import in_own_process
from zipssl.messages import say

# The cap is what `--max-duration auto` finds on a GPU with room to spare. One tick of the clock is one update.
_FLAGS = "--model base --batch-duration 600 --max-duration 900 --ref-duration 600"
_VARIANTS = {
    "ctc": ("finetune", "--use-ctc 1"),
    "transducer": ("finetune", "--use-ctc 0 --use-transducer 1"),
    "rubik": ("pretrain", "--optimizer rubik"),
}
_UPDATES, _VARIANT_UPDATES = 200, 9
_LAST_CLOCK = 60_000  # past the end of every schedule


def measure(clock: float, source: Path | None) -> dict[str, list[float]]:
    return in_own_process(count, clock, "zipformer", _UPDATES) | loader_core.measure(source)


def count(clock: float, family: str, num_updates: int) -> dict[str, list[float]]:
    from scripts.benchmarks.counting.corpus import write_corpus
    from scripts.benchmarks.counting.inductor import compiling_to_counts
    from scripts.benchmarks.counting.updates import UpdateCounter

    # Half of the updates follow the given clock, and are counted. The others go through all the schedules.
    half, flags = num_updates // 2, f"{_FLAGS} --encoder {family} --optimizer scaled-adam"
    clocks = [clock + update for update in range(half)] + [0, *np.geomspace(100, _LAST_CLOCK, half - 1)]
    counter = UpdateCounter()
    with tempfile.TemporaryDirectory() as name, compiling_to_counts(counter.counting):
        write_corpus(corpus := Path(name))
        say("compiling and counting pretraining, which takes minutes")
        updates = counter.count("pretrain", corpus, flags, clocks)
        variants = {
            f"_{name}": counter.count(stage, corpus, f"{flags} {more}", [clock] * _VARIANT_UPDATES)
            for name, (stage, more) in _VARIANTS.items()
        }
    samples: dict[str, list[float]] = {}
    for suffix, tallies in {"": updates[:half], **variants}.items():
        samples[f"device_kernels{suffix}"] = [tally.kernels.total() for tally in tallies]
        samples[f"device_gb{suffix}"] = [tally.bytes.total() / 1e9 for tally in tallies]
        samples[f"device_audio_s{suffix}"] = [tally.audio_s for tally in tallies]
    every = [*updates, *(tally for tallies in variants.values() for tally in tallies)]
    return samples | {
        "device_kernels_mean": [float(np.mean(samples["device_kernels"]))],
        "device_gb_mean": [float(np.mean(samples["device_gb"]))],
        "device_syncs": [max(tally.syncs for tally in every)],
        "device_recompiles": [sum(tally.compilations for tally in every)],
        "device_products": [tally.products for tally in updates[:half]],
        "device_unaligned_products": [max(tally.unaligned_products for tally in updates)],
    }
