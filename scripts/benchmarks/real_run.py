"""`ssl.pretrain` on the demo corpus, run in the caller's process so that the caller can patch timers into it."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zipssl.pretrain.command import COMMAND
from zipssl.tools.demo import CORPUS
from zipssl.tools.stages import run_stage


@contextmanager
def labelled_corpus() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        run_stage("prepare", [CORPUS / "train.tsv", "--dev", CORPUS / "dev.tsv", "--manifest-dir", folder])
        run_stage("kmeans", ["--manifest-dir", folder])
        yield Path(folder)


def pretrain(manifest_dir: Path, flags: str) -> None:
    """From nothing: no checkpoint, and no cached feature."""
    shutil.rmtree(manifest_dir / "run", ignore_errors=True)
    for cache in manifest_dir.rglob("*.cache"):
        cache.unlink()
    words = ["--manifest-dir", str(manifest_dir), "--exp-dir", str(manifest_dir / "run"), "--valid-interval", "1000"]
    COMMAND.run(COMMAND.parse([*words, *flags.split()], "ssl.pretrain")[0])
