"""`zipssl lm`: an n-gram model from text, for the beam searches."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

from zipssl.asr.search.arpa import is_arpa, read_arpa, write_arpa
from zipssl.asr.search.kneser_ney import estimate, number_words
from zipssl.asr.search.ngrams import MAGIC, MARKS, NgramTable, write_model
from zipssl.asr.search.token_table import MOST_TABLE_TOKENS, TABLE_BEAM_SIZE
from zipssl.asr.text import Normalisation, mixed_units
from zipssl.command import Command
from zipssl.config import REQUIRED, option
from zipssl.data.corpus import Corpus
from zipssl.data.text_files import TextFile, is_binary
from zipssl.errors import UserError
from zipssl.messages import format_bytes, format_count, progress, warn

Splitter = Callable[[str], list[str]]

_DEFAULT_ORDERS = {"words": 4, "tokens": 7}
_MOST_BYTES_FOR_LETTERS = 20_000_000  # Estimating takes about 100 bytes of memory for each letter.
_LONGEST_USUAL_WORD = 20  # characters, as a mean over the text


@dataclass(frozen=True)
class LmSettings:
    """Build an n-gram language model for --lm, or convert an ARPA model to a file that opens in seconds."""

    text: tuple[Path, ...] = option(
        REQUIRED, "text with a sentence a line, manifest dirs or cuts files; or one ARPA model", positional=True
    )
    out: Path = option(REQUIRED, "the model; it is ARPA text if its name ends in .arpa or .arpa.gz")
    order: int | None = option(None, "the longest n-gram (default: 4 words, or 7 tokens)", at_least=1, at_most=16)
    prune: int = option(0, "leave out n-grams, beyond single words, that occur at most this often", at_least=0)
    units: Literal["words", "tokens"] | None = option(
        None, "tokens need --checkpoint (default: tokens for an alphabet and up to 20 MB of files, else words)"
    )
    checkpoint: Path | None = option(None, "normalise the text as this recogniser does (default: as fine-tuning would)")
    language: str | None = option(None, "without --checkpoint: a code such as tr, for that language's rules of case")

    def __post_init__(self) -> None:
        if self.units == "tokens" and not self.checkpoint:
            raise UserError("--units tokens needs a recogniser's tokens", "Give --checkpoint too")
        if self.language and self.checkpoint:
            raise UserError("--language and --checkpoint both give the rules of case", "Give one of them")


class LmResult(TypedDict):
    lm: str
    units: str | None  # unknown for a converted model
    vocabulary: int
    ngrams: list[int]  # of each length
    bytes: int


def build_lm(settings: LmSettings) -> LmResult:
    out = settings.out
    check_texts(settings.text)
    if out.is_dir() or any(out.exists() and out.samefile(path) for path in settings.text):
        raise UserError(f"--out {out} is {'a folder' if out.is_dir() else 'one of the inputs'}", "Name a new file")
    if models := [path for path in settings.text if path.is_file() and is_arpa(path)]:
        if settings != LmSettings(text=(models[0],), out=out):
            raise UserError(f"{models[0]} is a model, which can only be converted", "Give it alone, with only --out")
        units, table = None, read_arpa(models[0])
    else:
        units, split = _splitter(settings)
        table = _estimate(settings, split, settings.order or _DEFAULT_ORDERS[units])
    if out.name.lower().endswith((".arpa", ".arpa.gz")):
        write_arpa(out, table)
    else:
        write_model(out, table.respelled())
    ngrams = [len(order.ngrams) for order in table.orders]
    vocabulary = len(table.words) - len(MARKS)
    return {"lm": str(out), "units": units, "vocabulary": vocabulary, "ngrams": ngrams, "bytes": out.stat().st_size}


def is_model(path: Path) -> bool:
    return not path.is_dir() and (TextFile(path).head().startswith(MAGIC) or is_arpa(path))


def check_texts(paths: tuple[Path, ...]) -> None:
    for path in paths:
        head = "" if path.is_dir() else TextFile(path).head()
        if head.startswith(MAGIC) or (is_binary(head) and not is_arpa(path)):
            raise UserError(f"{path} is not text", "Give plain or gzipped text, with a sentence a line")


def _estimate(settings: LmSettings, split: Splitter, order: int) -> NgramTable:
    lines = (line for path in settings.text for line in progress(_sentences(path), f"Reading {path.name}"))
    text = number_words(map(split, lines))
    if not text.num_sentences:
        raise UserError(f"there are no words in {', '.join(map(str, settings.text))}", "Give text, or transcribed cuts")
    if sum(map(len, text.words)) > _LONGEST_USUAL_WORD * len(text.words):
        warn("the words are very long; if this script has no spaces between them, give --units tokens")
    return estimate(text, order, settings.prune)


def _splitter(settings: LmSettings) -> tuple[str, Splitter]:
    """The units, and what splits a line into them."""
    normalisation = Normalisation(language=settings.language)
    if settings.checkpoint:
        from zipssl.asr.loading import load_model

        record = load_model(settings.checkpoint).record
        normalisation, tokenizer = record.normalisation, record.tokenizer
        is_alphabet = not tokenizer.is_subword and tokenizer.vocab_size <= MOST_TABLE_TOKENS
        is_small = sum(path.stat().st_size for path in settings.text) <= _MOST_BYTES_FOR_LETTERS
        if settings.units == "tokens" or (is_alphabet and is_small and not settings.units):
            return "tokens", lambda line: [tokenizer.symbols[token] for token in tokenizer.encode(normalisation(line))]
    return "words", lambda line: mixed_units(normalisation(line))


def _sentences(path: Path) -> Iterator[str]:
    """Of a manifest dir, only train is read, so that dev stays unseen. Model-labelled cuts are left out."""
    if path.is_dir() or path.name.lower().endswith((".jsonl", ".jsonl.gz")):
        corpus = Corpus.of_split(path, "train") if path.is_dir() else Corpus.open(path)
        cuts = map(corpus.cut, corpus.has_text.nonzero()[0].tolist())
        return (cut.text for cut in cuts if cut.text and not cut.model_labelled)
    return (line for _, line in TextFile(path).lines())


def describe(result: LmResult) -> str:
    counts = f"{format_count(sum(result['ngrams']), 'n-gram')} up to order {len(result['ngrams'])}"
    search = f"--decoding-method beam_search --lm {shlex.quote(result['lm'])}"
    if result["units"] == "tokens" and result["vocabulary"] + len(MARKS) <= MOST_TABLE_TOKENS:
        search += f" --beam-size {TABLE_BEAM_SIZE}"
    return (
        f"{result['lm']}: {counts}, a vocabulary of {result['vocabulary']:,}, {format_bytes(result['bytes'])}\n"
        f"to tune its weights, add to your `zipssl decode`: {search} --tune-lm 1"
    )


COMMAND = Command(LmSettings, build_lm, describe)
