"""Which rows of a corpus are in which language."""

import json

import numpy as np

from zipssl.data.corpus import Corpus
from zipssl.data.utterances import RowIndices
from zipssl.files import atomic_write, file_lock, write_json
from zipssl.messages import progress


def rows_by_language(corpus: Corpus, rows: RowIndices) -> dict[str, RowIndices]:
    """Names are in lower case. Cuts that give none are under ""."""
    names, codes = _language_column(corpus)
    if len(names) == 1:
        return {names[0]: rows}
    chosen = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
    codes = codes[chosen]
    return {names[code]: chosen[codes == code] for code in np.unique(codes)}


def _language_column(corpus: Corpus) -> tuple[list[str], np.ndarray]:
    """Made on first use and kept with the index, since few runs need it."""
    codes_path, names_path = corpus.index_dir / "languages-1.npy", corpus.index_dir / "languages-1.json"
    if not names_path.exists():
        with file_lock(corpus.index_dir / "languages.lock"):
            if not names_path.exists():
                numbers: dict[str, int] = {}
                rows = progress(range(len(corpus)), f"Reading the languages of {corpus.cuts_path.name}", len(corpus))
                languages = ((corpus.cut(row).language or "").strip().lower() for row in rows)
                with atomic_write(codes_path) as file:
                    np.save(file, np.fromiter((numbers.setdefault(name, len(numbers)) for name in languages), np.int32))
                write_json(names_path, list(numbers))
    return json.loads(names_path.read_bytes()), np.load(codes_path, mmap_mode="r")
