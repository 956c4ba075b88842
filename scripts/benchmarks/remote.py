"""The loader's speed on one core from a bucket, with 50 ms added to each request, over its speed from local disk."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from scripts.benchmarks import servers, shards
from scripts.benchmarks.processes import in_own_process

_BUCKET, _DELAY_S = "s3://speech", 0.05


def measure(source: Path | None = None) -> dict[str, list[float]]:
    """`remote` needs an idle machine. `remote_core` is the same ratio by processor time, which does not."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        root, (slow_port,) = Path(name), servers.free_ports(1)
        folder = shards.write_shards(source, root)
        stack.enter_context(patch.dict(os.environ, servers.s3_environment(slow_port)))
        with _off_the_last_core():
            port = stack.enter_context(servers.seaweedfs(root / "server"))
            stack.enter_context(servers.relay(slow_port, port, _DELAY_S))
        servers.upload(folder, _BUCKET, port)
        sides = [
            (shards.prepare_with_labels(_BUCKET, root / "remote"), (_BUCKET,)),
            (shards.prepare_with_labels(folder, root / "local"), ()),
        ]
        turns = [[in_own_process(shards.our_speed, *side) for side in sides] for _ in range(shards.TURNS)]
    return {
        "remote": [remote.per_s / local.per_s for remote, local in turns],
        "remote_core": [remote.per_core_s / local.per_core_s for remote, local in turns],
        "remote_audio_s": [remote.per_s for remote, _ in turns],
    }


@contextmanager
def _off_the_last_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores - {max(cores)} or cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
