"""The transcribed cuts of a corpus, to score a model against."""

from collections.abc import Iterator

import numpy as np

from zipssl.asr.text import Normalisation
from zipssl.data.corpus import Corpus
from zipssl.data.epoch_order import IntArray
from zipssl.data.read_ahead import read_ahead
from zipssl.errors import AudioError, UserError
from zipssl.messages import warn


def cut_hashes(corpus: Corpus, rows: IntArray | list[int]) -> list[int]:
    """A hash of each cut's id and length, in rising order."""
    return sorted((corpus.id_hashes[rows] ^ corpus.num_samples[rows].astype("u8")).tolist())


class References:
    def __init__(self, corpus: Corpus, normalisation: Normalisation) -> None:
        self.corpus = corpus
        self.rows: list[int] = corpus.has_text.nonzero()[0].tolist()
        self.texts = [normalisation(corpus.text(row) or "") for row in self.rows]
        self.unreadable: dict[int, AudioError] = {}
        if not any(self.texts):
            raise UserError(
                f"No cut in {corpus.cuts_path} has a transcript to score against.",
                "Give --cuts with transcribed cuts, or use `python -m finetune.transcribe` for the text alone.",
            )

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
