"""What a fine-tuned checkpoint holds under "task": all that decoding needs beside the weights, as plain data."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from zipssl.asr.config import HeadSettings
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import Tokenizer, tokenizer_from_dict
from zipssl.data.corpus import Corpus


def task_record(
    heads: HeadSettings, tokenizer: Tokenizer, normalisation: Normalisation, typical_duration_s: float | None = None
) -> dict[str, Any]:
    """`typical_duration_s` is the length of the longer training examples. Long audio is cut to it for decoding."""
    # The back end belongs to the machine, not the model: a run may resume without k2.
    head_values = {name: value for name, value in asdict(heads).items() if name != "transducer_backend"}
    return {
        "heads": head_values,
        "tokenizer": tokenizer.to_dict(),
        "normalisation": normalisation.to_dict(),
        "typical_duration_s": typical_duration_s and float(typical_duration_s),
    }


def cut_marks(corpus: Corpus, rows: Any) -> list[int]:
    """A number for each cut, from its id and length, by which decoding knows one that was trained on."""
    return sorted((corpus.id_hashes[rows] ^ corpus.num_samples[rows].astype("u8")).tolist())


def read_record(record: Mapping[str, Any]) -> tuple[HeadSettings, Tokenizer, Normalisation]:
    return (
        HeadSettings(**record["heads"]),
        tokenizer_from_dict(record["tokenizer"]),
        Normalisation.from_dict(record["normalisation"]),
    )
