"""One corpus's label dir: its copy of the codebook, its labels, and when they may be replaced."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from kmeans.codebook import Codebook
from kmeans.features import FeatureExtractor
from kmeans.labelling import label_split
from kmeans.npz import load_npz, save_npz
from zipssl.data.corpora import has_dev
from zipssl.data.corpus import Corpus
from zipssl.data.labels.header import (
    CODEBOOK_NAME,
    REPORT_NAME,
    LabelHeader,
    estimate_bytes,
    lock_labels,
    remove_labels,
)
from zipssl.errors import UserError
from zipssl.messages import format_bytes, say
from zipssl.paths import SPLITS

OVERWRITE = "Give another --label-dir to keep both, or --overwrite to replace it"


@dataclass(frozen=True)
class LabelDir:
    path: Path
    splits: dict[str, Corpus]
    overwrite: bool

    @staticmethod
    def open(path: Path, manifest_dir: Path, overwrite: bool) -> "LabelDir":
        splits = SPLITS if has_dev(manifest_dir) else ("train",)
        return LabelDir(path, {split: Corpus.of_split(manifest_dir, split) for split in splits}, overwrite)

    def is_labelled_with(self, codebook: Codebook) -> bool:
        header, train = LabelHeader.read(self.path / "train"), self.splits["train"]
        return header is not None and (header.codebook_hash, header.fingerprint) == (codebook.hash(), train.fingerprint)

    def adopt(self, codebook: Codebook, source: Path) -> None:
        """Copy the codebook of a mix here, so that each label dir is whole on its own."""
        with lock_labels(self.path):
            stored = load_npz(self.path / CODEBOOK_NAME, Codebook)
            if stored and stored.hash() == codebook.hash():
                return
            if stored and not self.overwrite:
                raise UserError(f"the codebook in {self.path} is not that of {source}, and a mix needs one", OVERWRITE)
            check_no_imported_labels(self.path, self.overwrite)
            replace_codebook(self.path, codebook)

    def label(self, codebook: Codebook, extractor: FeatureExtractor, num_workers: int) -> int:
        """Return the number of shards that this command labelled."""
        rate_hz, num_classes, codebook_hash = codebook.rate_hz, len(codebook.centres), codebook.hash()
        headers = {
            split: LabelHeader.plan(self.path / split, corpus, rate_hz, num_classes, codebook_hash)
            for split, corpus in self.splits.items()
        }
        with lock_labels(self.path):
            stale = [split for split in SPLITS if self._is_stale(split, headers.get(split), codebook_hash)]
            new = [split for split in headers if LabelHeader.read(self.path / split) != headers[split]]
            if new:
                check_disk(self.path, sum(estimate_bytes(self.splits[split], rate_hz, num_classes) for split in new))
            for split in stale:
                _delete_labels(self.path, split)
            for split in new:
                headers[split].save()
        return sum(
            label_split(headers[split], corpus, codebook, extractor, num_workers)
            for split, corpus in self.splits.items()
        )

    def _is_stale(self, split: str, wanted: LabelHeader | None, codebook_hash: str) -> bool:
        """Whether the split's stored labels must be deleted. Without --overwrite that is an error."""
        stored = LabelHeader.read(self.path / split)
        if stored is None or (stored.codebook_hash == codebook_hash and wanted in (None, stored)):
            return False
        if not self.overwrite:
            made = "for other cuts" if stored.codebook_hash == codebook_hash else "with another codebook"
            raise UserError(f"the set of {split} labels in {self.path} was made {made}", OVERWRITE)
        return True


def check_no_imported_labels(folder: Path, overwrite: bool) -> None:
    if any(LabelHeader.read(folder / split) for split in SPLITS) and not overwrite:
        raise UserError(
            f"{folder} already holds labels without a codebook, such as those that came with a corpus",
            "Pretrain on them as they are, give another --label-dir to keep both, or --overwrite to replace them",
        )


def replace_codebook(folder: Path, codebook: Codebook) -> None:
    """The old labels go first, so that they are never found beside the new codebook."""
    for split in SPLITS:
        _delete_labels(folder, split)
    save_npz(folder / CODEBOOK_NAME, codebook)


def check_disk(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    needed, free = format_bytes(needed_bytes), format_bytes(free_bytes)
    if needed_bytes > free_bytes:
        raise UserError(f"{folder} needs about {needed}, and its disk has {free}", "Free some, or give --label-dir")
    say(f"Writing about {needed} to {folder}, which has {free} free")


def _delete_labels(folder: Path, split: str) -> None:
    (folder / REPORT_NAME).unlink(missing_ok=True)
    remove_labels(folder / split)
