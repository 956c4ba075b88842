"""The transcribed cuts of each corpus of a fine-tuning."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from finetune.references import reference_rows
from zipssl.data.corpora import Corpora
from zipssl.data.corpus import Corpus
from zipssl.data.dataset import Split
from zipssl.data.epoch_order import IntArray
from zipssl.data.utterances import rows_within
from zipssl.errors import UserError


class Transcribed(NamedTuple):
    corpus: Corpus
    rows: IntArray
    texts: list[str]

    @property
    def is_model_labelled(self) -> bool:
        """Judged by one cut, as `zipssl pseudolabel` writes a corpus of its own."""
        return bool(len(self.rows) and self.corpus.cut(int(self.rows[0])).model_labelled)


def read_transcribed(
    corpora: Corpora, split: Split, limits_s: tuple[float, float], notes: list[str]
) -> dict[str, Transcribed]:
    """A corpus without transcripts is passed over, so that one list of corpora serves pretraining too."""
    opened = corpora.train if split == "train" else corpora.dev
    usable = {
        name: np.flatnonzero(corpus.has_text) if split == "train" else np.asarray(reference_rows(corpus), np.int64)
        for name, corpus in opened.items()
    }
    with_text = {name: corpus for name, corpus in opened.items() if len(usable[name])}
    if not with_text and split == "train":
        raise UserError(
            f"no cut in {' or '.join(str(corpus.cuts_path) for corpus in opened.values())} has a transcript",
            "Put a .txt beside some clips, or add a transcribed source, and prepare the corpus again",
        )
    if not with_text:
        notes.append("warning: no dev cut has a transcript, so there is no validation")
    elif others := [name for name in opened if name not in with_text]:
        notes.append(f"{split}: left out, as no cut has a transcript: {', '.join(others)}")
    found = {}
    for name, corpus in (with_text or opened).items():
        with corpora.naming(name):
            rows = np.asarray(rows_within(corpus, usable[name], limits_s, split, notes))
        found[name] = Transcribed(corpus, rows, [corpus.text(row) or "" for row in rows.tolist()])
    return found


def all_texts(cuts: Mapping[str, Transcribed]) -> list[str]:
    return [text for each in cuts.values() for text in each.texts]


def with_texts(cuts: Mapping[str, Transcribed], texts: Iterable[str]) -> dict[str, Transcribed]:
    """`texts` is in the order of `all_texts`."""
    rest = iter(texts)
    return {name: each._replace(texts=list(islice(rest, len(each.rows)))) for name, each in cuts.items()}
