"""The counts of the `device` row, for a Zapformer."""

from scripts.benchmarks import device
from scripts.benchmarks.processes import in_own_process

_UPDATES = 40  # It draws nothing, so only the batches' shapes vary.


def measure(clock: float) -> dict[str, list[float]]:
    samples = in_own_process(device.count, clock, "zapformer", _UPDATES)
    return {key.replace("device", "device_zapformer"): values for key, values in samples.items()}
