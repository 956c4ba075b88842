"""Locks by which processes, on one host or several, share out the shards of a job."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LOCKS_NAME = ".claims"  # byte N of this file is the lock of shard N


@contextmanager
def claim(folder: Path, shard: int, wait: bool) -> Iterator[bool]:
    """Whether this process now holds the shard. The kernel frees it if the process is killed."""
    with open(folder / _LOCKS_NAME, "a") as locks:
        try:
            fcntl.lockf(locks, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB, 1, shard)
        except (BlockingIOError, PermissionError):
            is_held = False
        else:
            is_held = True
        yield is_held
