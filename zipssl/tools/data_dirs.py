"""Finding a run's cuts and labels from its saved flags, even after the run has moved or from another directory."""

import os
from collections.abc import Mapping
from pathlib import Path

from zipssl.paths import MANIFEST_DIR, labels_in
from zipssl.train.checkpointing import ExpDir


def find_data_dirs(exp_dir: ExpDir, flags: Mapping[str, object], manifest_dir: Path | None = None) -> tuple[Path, Path]:
    """The manifest dir, unless it is given, and the label dir."""
    manifest_dir = manifest_dir or _find(Path(str(flags.get("manifest_dir") or MANIFEST_DIR)), exp_dir, flags)
    saved = flags.get("label_dir")
    return manifest_dir, _find(Path(str(saved)), exp_dir, flags) if saved else labels_in(manifest_dir)


def _find(saved: Path, exp_dir: ExpDir, flags: Mapping[str, object]) -> Path:
    """Try the same place relative to the run, then the saved path from here, then from each parent of the run."""
    run_dir, saved_run_dir = exp_dir.path.resolve(), Path(str(flags.get("exp_dir") or f"exp/{exp_dir.stage}"))
    candidates = [saved, *(parent / saved for parent in run_dir.parents)]
    if saved.is_absolute() == saved_run_dir.is_absolute():
        candidates.insert(0, Path(os.path.normpath(run_dir / os.path.relpath(saved, saved_run_dir))))
    return next((folder for folder in candidates if os.path.isdir(folder)), saved)
