"""Finding a run's cuts and labels from its saved flags, even after the run has moved or from another directory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from zipssl.data.mix_settings import MixSettings, label_dir_of
from zipssl.train.checkpointing import ExpDir

_DIR_FLAGS = ("manifest_dir", "label_dir")


def find_data_dirs(exp_dir: ExpDir, flags: Mapping[str, object], manifest_dir: Path | None = None) -> tuple[Path, Path]:
    """The manifest dir, unless it is given, and the label dir. Of a mix, they are the first corpus's."""
    saved_dir, saved_labels = (Path(str(path)) if (path := flags.get(key)) else None for key in _DIR_FLAGS)
    mix = MixSettings(corpus=tuple(cast(Sequence[str], flags.get("corpus", ()))[:1]))
    name, first_dir = next(iter(mix.manifest_dirs(saved_dir).items()))
    manifest_dir = manifest_dir or _find(first_dir, exp_dir, flags)
    return manifest_dir, label_dir_of(name, manifest_dir, saved_labels and _find(saved_labels, exp_dir, flags))


def _find(saved: Path, exp_dir: ExpDir, flags: Mapping[str, object]) -> Path:
    """Try the same place relative to the run, then the saved path from here, then from each parent of the run."""
    run_dir, saved_run_dir = exp_dir.path.resolve(), Path(str(flags.get("exp_dir") or f"exp/{exp_dir.stage}"))
    candidates = [saved, *(parent / saved for parent in run_dir.parents)]
    if saved.is_absolute() == saved_run_dir.is_absolute():
        candidates.insert(0, Path(os.path.normpath(run_dir / os.path.relpath(saved, saved_run_dir))))
    return next((folder for folder in candidates if os.path.isdir(folder)), saved)
