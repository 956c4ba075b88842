"""The flags that name several corpora and balance them, for k-means and every training."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zipssl.config import option
from zipssl.errors import UserError
from zipssl.paths import MANIFEST_DIR, labels_in, split_named_source

MAIN = "main"  # the name of --manifest-dir's corpus
MANIFEST_DIR_DEFAULT = f"(default: {MANIFEST_DIR}, unless there is a --corpus)"
_NAME = re.compile(r"\w[\w.+-]*")


@dataclass(frozen=True)
class MixSettings:
    corpus: tuple[str, ...] = option(
        (), f"[NAME=]MANIFEST_DIR, once for each corpus; --manifest-dir's is named {MAIN}", "mix", repeatable=True
    )
    corpus_weight: tuple[str, ...] = option(
        (), "NAME=WEIGHT, once for each corpus or language: its share of the audio drawn", "mix", repeatable=True
    )
    mix_temperature: float | None = option(
        None,
        "shares go with hours^(1/X), so a higher X evens them (default: 1)",
        "mix",
        at_least=0.1,
        alternative_to="corpus_weight",
    )
    mix_by: Literal["corpus", "language"] = option("corpus", "what the weights or the temperature balance", "mix")

    def __post_init__(self) -> None:
        if self.weights and self.mix_temperature:
            raise UserError("--corpus-weight and --mix-temperature both set the shares", "Give one of them")

    @property
    def weights(self) -> dict[str, float]:
        weights: dict[str, float] = {}
        for word in self.corpus_weight:
            name, _, text = (part.strip() for part in word.rpartition("="))
            try:
                weight = float(text)
            except ValueError:
                weight = math.nan
            if not name or not 0 <= weight < math.inf:
                raise UserError(f"--corpus-weight cannot be {word!r}", "Give NAME=WEIGHT, such as books=0.3")
            if weights.setdefault(name, weight) != weight:
                raise UserError(f"--corpus-weight gives {name} two weights", "Give it one")
        return weights

    def manifest_dirs(self, manifest_dir: Path | None) -> dict[str, Path]:
        """By name, in the order given."""
        dirs = {MAIN: manifest_dir or MANIFEST_DIR} if manifest_dir or not self.corpus else {}
        for word in self.corpus:
            name, source = split_named_source(word)
            folder = Path(source).expanduser()
            name = os.path.basename(os.path.abspath(folder)) if name is None else name
            if not _NAME.fullmatch(name):
                raise UserError(
                    f"--corpus {word}: {name!r} cannot name a corpus", "Give NAME=DIR, with letters, digits, - or _"
                )
            if name in dirs:
                raise UserError(f"{dirs[name]} and {folder} are both named {name}", "Give each as --corpus NAME=DIR")
            for other, other_folder in dirs.items():
                if os.path.realpath(folder) == os.path.realpath(other_folder):
                    raise UserError(
                        f"{folder} is given twice, as {other} and as {name}", "Give it once, and raise its weight"
                    )
            dirs[name] = folder
        return dirs


def label_dir_of(name: str, manifest_dir: Path, label_dir: Path | None) -> Path:
    """Each corpus has labels of its own, so that adding one leaves the others' alone."""
    if label_dir is None:
        return labels_in(manifest_dir)
    return label_dir if name == MAIN else label_dir / "corpora" / name
