"""The names of the folders and files that more than one command looks for."""

from pathlib import Path

SPLITS = ("train", "dev")
MANIFEST_DIR = Path("data/manifests")

# In a run's folder.
CHECKPOINTS_NAME = "checkpoints"
CONFIG_NAME = "config.json"
LOCK_NAME = ".lock"
LOG_NAME = "log.txt"


def labels_in(manifest_dir: Path) -> Path:
    return manifest_dir / "labels"


def split_named_source(word: str) -> tuple[str | None, str]:
    """The two parts of `--test [NAME=]SOURCE`. A URL or a path that exists has no name, even if it holds "="."""
    name, equals, source = word.partition("=")
    return (name, source) if equals and "://" not in name and not Path(word).exists() else (None, word)
