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
