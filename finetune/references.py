"""The transcribed cuts of a corpus, to score a model against."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from zipssl.asr.text import Normalisation
from zipssl.data.corpus import Corpus, cuts_path_of, find_test_sets
from zipssl.data.epoch_order import IntArray
from zipssl.data.read_ahead import read_ahead
from zipssl.data.text_files import TextFile
from zipssl.errors import AudioError, UserError
from zipssl.messages import say, warn


def cut_hashes(corpus: Corpus, rows: IntArray | list[int]) -> list[int]:
    """A hash of each cut's id and length, in rising order."""
    return sorted((corpus.id_hashes[rows] ^ corpus.num_samples[rows].astype("u8")).tolist())


def reference_rows(corpus: Corpus) -> IntArray:
    """The cuts whose transcript no model wrote."""
    rows = np.flatnonzero(corpus.has_text).tolist()
    return np.array([row for row in rows if not corpus.cut(row).model_labelled], np.int64)


def held_out_corpora(manifest_dir: Path) -> list[Corpus]:
    """Dev and then every test set, less those with no transcript."""
    paths = [cuts_path_of(manifest_dir, "dev"), *find_test_sets(manifest_dir).values()]
    corpora = [Corpus.open(path) for path in paths if path.is_file() and any(TextFile(path).lines())]
    if not corpora:
        raise UserError(
            f"There are no dev or test cuts in {manifest_dir}.",
            "Run `python -m manifests.prepare` first, point --manifest-dir at its output, or give --cuts.",
        )
    transcribed = [corpus for corpus in corpora if len(reference_rows(corpus))] or corpora[:1]  # References refuses it
    for corpus in corpora:
        if corpus not in transcribed:
            warn(f"{corpus.cuts_path} has no transcripts, and is not scored")
    return transcribed


class References:
    def __init__(self, corpus: Corpus, normalisation: Normalisation) -> None:
        self.corpus = corpus
        self.rows: list[int] = reference_rows(corpus).tolist()
        self.name = re.sub(r"^cuts_|(\.jsonl?)?(\.gz)?$", "", corpus.cuts_path.name)
        raw_texts = [corpus.text(row) or "" for row in self.rows]
        self.texts = [normalisation(text) for text in raw_texts]
        if markup := normalisation.describe_markup(raw_texts):
            say(f"{self.name}: {markup}")
        self.unreadable: dict[int, AudioError] = {}
        if not any(self.texts):
            labelled = ", as a model's own do not count" if len(self.rows) < corpus.has_text.sum() else ""
            raise UserError(
                f"No cut in {corpus.cuts_path} has a transcript to score against{labelled}.",
                "Give --cuts with transcribed cuts, or use `python -m finetune.transcribe` for the text alone.",
            )

    def subset(self, part: slice) -> Self:
        other = copy.copy(self)
        other.rows, other.texts, other.unreadable = self.rows[part], self.texts[part], {}
        return other

    def hashes(self) -> list[int]:
        return cut_hashes(self.corpus, self.rows)

    def clips(self, ahead_samples: int = 0) -> Iterator[np.ndarray]:
        """Each row's audio. A cut that cannot be read is empty, so that it counts against the score."""
        for row, load in read_ahead(self.corpus, self.rows, ahead_samples):
            try:
                yield load()
            except AudioError as error:
                if not self.unreadable:
                    warn(f"cuts that cannot be read count as all deleted. The first: {error}")
                self.unreadable[row] = error
                yield np.zeros(0, np.float32)
        if len(self.unreadable) == len(self.rows):
            raise UserError(f"No audio of {self.corpus.cuts_path} can be read.", "Restore it, or prepare it again.")
