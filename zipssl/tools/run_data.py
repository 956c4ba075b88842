"""Finding a run's data from the paths in its settings, after the run has moved or the working directory has changed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zipssl.paths import MANIFEST_DIR, labels_in


def find_manifest_dir(run_dir: Path, stage: str, flags: Mapping[str, Any]) -> Path:
    return _find(Path(flags.get("manifest_dir") or MANIFEST_DIR), run_dir, stage, flags)


def find_label_dir(run_dir: Path, flags: Mapping[str, Any], manifest_dir: Path) -> Path:
    saved = flags.get("label_dir")
    return _find(Path(saved), run_dir, "pretrain", flags) if saved else labels_in(manifest_dir)


def _find(saved: Path, run_dir: Path, stage: str, flags: Mapping[str, Any]) -> Path:
    """The folder that lies to the run as it once did; else the saved path, from here or from above the run."""
    run_dir, saved_run_dir = run_dir.resolve(), Path(flags.get("exp_dir") or Path("exp") / stage)
    candidates = [saved, *(parent / saved for parent in run_dir.parents)]
    if saved.is_absolute() == saved_run_dir.is_absolute():
        candidates.insert(0, Path(os.path.normpath(run_dir / os.path.relpath(saved, saved_run_dir))))
    return next((folder for folder in candidates if os.path.isdir(folder)), saved)
