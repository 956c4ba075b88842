"""Fetched bytes on a local disk, shared by every process, within a limit of size."""

import fcntl
import hashlib
import os
import random
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_FOLDERS = [f"{number:02x}" for number in range(256)]
_CHECKSUM_BYTES = 4
_FREED_SHARE = 0.02  # of the limit, at a time, so that most writes list no folder


@dataclass(frozen=True)
class DiskCache:
    """Entries are dropped at random: as each epoch is shuffled, the least recently used is the likeliest to be next."""

    folder: Path
    limit_bytes: int

    def get(self, key: str) -> bytes | None:
        """A torn or damaged entry is a miss."""
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        data = content[_CHECKSUM_BYTES:]
        return data if content[:_CHECKSUM_BYTES] == _checksum(data) else None

    def put(self, key: str, data: bytes) -> None:
        path, size = self._path(key), len(data) + _CHECKSUM_BYTES
        if size > self.limit_bytes:
            return
        with suppress(OSError):  # a full or read-only disk only costs speed
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(os.open(path.parents[1] / "used", os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as counter:
                fcntl.flock(counter, fcntl.LOCK_EX)
                used = int.from_bytes(counter.read(8)) - (path.stat().st_size if path.exists() else 0)
                if used + size > self.limit_bytes:
                    used = self._shrink(used, int((1 - _FREED_SHARE) * self.limit_bytes) - size)
                # Counted first, so that a kill can only make the count too high.
                os.pwrite(counter.fileno(), (max(used, 0) + size).to_bytes(8), 0)
                path.write_bytes(_checksum(data) + data)

    def _shrink(self, used: int, wanted: int) -> int:
        for name in random.SystemRandom().sample(_FOLDERS, len(_FOLDERS)):
            for path in (self.folder / "zipssl-ranges" / name).glob("*"):
                used -= path.stat().st_size
                path.unlink()
                if used <= wanted:
                    return used
        return 0

    def _path(self, key: str) -> Path:
        name = hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=16).hexdigest()
        return self.folder / "zipssl-ranges" / name[:2] / name


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
