"""Tokenizers: characters, SentencePiece, or a user's own table. Blank is always id 0."""

import base64
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

import sentencepiece

from zipssl import hub
from zipssl.asr.config import TokenKind
from zipssl.asr.text import WORD_START, is_unspaced
from zipssl.data.text_files import TextFile
from zipssl.errors import UserError

BLANK_ID = 0
BLANK, UNKNOWN = "<blk>", "<unk>"
DEFAULT_SUBWORDS = 500
TOKEN_FILES = ("bpe.model", "tokens.txt")  # in a language folder, the better one first

_BLANK_NAMES = (BLANK, "<blank>", "<eps>", "<pad>")
WORD_START_NAMES = ("|", "<space>")
_BYTE_SYMBOLS = {f"<0x{value:02X}>": bytes([value]) for value in range(256)}
_SPECIAL = re.compile(r"<.+>|\[.+\]")
_DISAMBIGUATION = re.compile(r"#\d+")
_TABLE_REMEDY = "Write one symbol a line, with a whole-number id after every one or after none."
_BYTES_REMEDY = "Fine-tune the encoder with new tokens: give --keep-heads 0."
_MOST_EXTENDED_LATIN = 50  # Chinese in bytes takes about 70 such letters, and Latvian in both cases 22.

_SUBWORDS_FROM_CHARACTERS = 600_000  # About 11 hours of English; with less, rare pieces are seen too seldom.
_LARGEST_ALPHABET = 250  # Beyond it (Chinese, Japanese, Korean) a character is already a syllable.
_LARGEST_CLOSED_VOCABULARY, _LEAST_WORDS_TO_JUDGE = 100, 100
_TRAINING_SENTENCES = 300_000


class Tokenizer:
    """A table of symbols, applied by longest match. Each word starts with ▁, where the table has that mark."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = tuple(symbols)
        self.unknown_id = self.symbols.index(UNKNOWN) if UNKNOWN in self.symbols else None
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols) if not _SPECIAL.fullmatch(symbol)}
        longest_first = sorted((symbol for symbol in self._ids if len(symbol) > 1), key=len, reverse=True)
        self._next_piece = re.compile("|".join([*map(re.escape, longest_first), "."]))
        self._prefix = WORD_START if any(symbol.startswith(WORD_START) for symbol in self._ids) else ""
        has_bytes = set(_BYTE_SYMBOLS) <= set(self.symbols)
        self._byte_ids = [self.symbols.index(symbol) for symbol in _BYTE_SYMBOLS] if has_bytes else []
        self.spellings = tuple(
            _BYTE_SYMBOLS.get(symbol) or symbol.replace(WORD_START, " ").encode() for symbol in self.symbols
        )
        self.vocab_size = len(self.symbols)
        self.is_subword = any(len(symbol.lstrip(WORD_START)) > 1 for symbol in self._ids)
        # As in a closed vocabulary, where every symbol but the letters is a whole word.
        self.has_word_tokens = self.is_subword and all(each[0] == WORD_START for each in self._ids if len(each) > 1)

    @property
    def case(self) -> Literal["lower", "upper", "keep"]:
        """The case that text must be in for this table to spell it."""
        letters = "".join(self._ids)
        has_upper, has_lower = letters != letters.lower(), any(map(str.islower, letters))
        return "lower" if not has_upper else "keep" if has_lower else "upper"

    @property
    def kind_name(self) -> str:
        return "whole words and characters" if self.has_word_tokens else "subwords" if self.is_subword else "characters"

    def encode(self, text: str) -> list[int]:
        """Words are encoded one by one, so joining two texts joins their tokens."""
        return [token for word in text.split() for token in self._encode_word(word)]

    def decode(self, tokens: Iterable[int]) -> str:
        spelling = b"".join(self.spellings[token] for token in tokens if token != BLANK_ID)
        return " ".join(spelling.decode(errors="replace").split())

    def lost_characters(self, texts: Iterable[str]) -> Counter[str]:
        """How often each character of the texts has no token. Spaces count where they separate words."""
        words: Counter[str] = Counter()
        lost: Counter[str] = Counter()
        for text in texts:
            words.update(parts := text.split())
            if not self._prefix:
                lost[" "] += sum(not (is_unspaced(a[-1]) or is_unspaced(b[0])) for a, b in pairwise(parts))
        for word, count in words.items():
            tokens = self._encode_word(word)
            if self.unknown_id is None or self.unknown_id in tokens:  # A table without <unk> drops what it lacks.
                spelled = self.decode(token for token in tokens if token != self.unknown_id)
                lost.update({character: count * n for character, n in (Counter(word) - Counter(spelled)).items()})
        return +lost

    def to_dict(self) -> dict[str, object]:
        return {"symbols": list(self.symbols)}

    def _encode_word(self, word: str) -> list[int]:
        tokens = []
        for piece in self._next_piece.findall(self._prefix + word):
            if piece in self._ids:
                tokens.append(self._ids[piece])
            elif self._byte_ids:
                tokens += [self._byte_ids[value] for value in piece.replace(WORD_START, " ").encode()]
            elif self.unknown_id is not None:
                tokens.append(self.unknown_id)
        return tokens


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model. One that does not reserve id 0 for the blank has every id raised by one."""

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        pieces = [self._processor.id_to_piece(index) for index in range(self._processor.get_piece_size())]
        pieces[self._processor.unk_id()] = UNKNOWN
        self._shift = 0 if pieces[0] in _BLANK_NAMES else 1
        super().__init__([BLANK, *pieces[1 - self._shift :]])

    def to_dict(self) -> dict[str, object]:
        return {"sentencepiece": base64.b64encode(self._model).decode()}

    def _encode_word(self, word: str) -> list[int]:
        # A transcript may spell out the blank's name, which icefall's models would encode as the blank.
        return [token + self._shift for token in self._processor.encode(word) if token + self._shift != BLANK_ID]


def tokenizer_from_dict(values: object) -> Tokenizer:
    match values:
        case {"sentencepiece": str(model)}:
            return SentencePieceTokenizer(base64.b64decode(model))
        case {"symbols": list(symbols)}:
            return Tokenizer(symbols)
    raise TypeError("its tokenizer is of no known kind")


def build_tokenizer(
    normalised_texts: Iterable[str],
    kind: TokenKind = "auto",
    vocab_size: int | None = None,
    byte_fallback: bool = False,
) -> Tokenizer:
    """The same texts, in any order, give the same tokenizer. `vocab_size` is an upper limit, and implies subwords."""
    texts = sorted(text for text in normalised_texts if text.strip())
    alphabet = sorted({character for text in texts for character in set(text) if not character.isspace()})
    if not alphabet:
        raise UserError("The transcripts hold no text once normalised.", "Transcribe some of the training audio.")
    characters = [BLANK, UNKNOWN, *(_BYTE_SYMBOLS if byte_fallback else ()), WORD_START, *alphabet]
    if kind == "auto" and vocab_size is None and (words := _closed_vocabulary(texts)):
        return Tokenizer([*characters, *(WORD_START + word for word in words)])
    if kind == "auto":
        suits_subwords = sum(map(len, texts)) >= _SUBWORDS_FROM_CHARACTERS and len(alphabet) <= _LARGEST_ALPHABET
        kind = "bpe" if suits_subwords or vocab_size is not None else "char"
    if vocab_size is not None and vocab_size < len(characters):
        raise UserError(
            f"A vocabulary of {vocab_size} is too small: the characters and special tokens take {len(characters)}.",
            f"Give --vocab-size {len(characters)} or more, or leave it out.",
        )
    if kind == "char":
        return Tokenizer(characters)
    size = vocab_size or max(DEFAULT_SUBWORDS + 256 * byte_fallback, 2 * len(alphabet) + len(characters))
    return SentencePieceTokenizer(_train_sentencepiece(texts, alphabet, size, byte_fallback))


def _closed_vocabulary(texts: list[str]) -> list[str]:
    """The words, if they are few and a new one is unlikely, as with digits or commands. Nothing needs spelling then."""
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text.split())
        if len(counts) > _LARGEST_CLOSED_VOCABULARY:
            return []
    # The Good-Turing estimate of the chance of a new word is the share of words seen once.
    seen_once = sum(count == 1 for count in counts.values())
    is_closed = counts.total() >= _LEAST_WORDS_TO_JUDGE and seen_once <= 0.01 * counts.total()
    return sorted(counts) if is_closed else []


def _train_sentencepiece(texts: list[str], alphabet: list[str], vocab_size: int, byte_fallback: bool) -> bytes:
    stride = -(-len(texts) // _TRAINING_SENTENCES)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*texts[::stride], *alphabet]),  # The sample may lack a character.
        model_writer=model,
        model_type="unigram",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=byte_fallback,
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        pad_id=BLANK_ID,
        pad_piece=BLANK,
        unk_id=1,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # The result depends on the thread count.
        minloglevel=2,
    )
    return model.getvalue()


def read_tokenizer(path: Path | str) -> Tokenizer:
    """Read a SentencePiece model, a tokens.txt, or an icefall language folder that holds either."""
    path = find_token_file(Path(path))
    if path.suffix.lower() == ".txt":
        return Tokenizer(_usable_symbols(_read_table(path), path))
    try:
        return SentencePieceTokenizer(path.read_bytes())
    except (RuntimeError, OSError, IndexError, ValueError) as error:
        raise UserError(f"{path} is not a SentencePiece model.", "Give the .model file from its trainer.") from error


def find_token_file(name: Path) -> Path:
    for candidate in [name / file for file in TOKEN_FILES] if hub.is_folder(name) else [name]:
        if path := hub.find(candidate):
            return path
    remedy = "Give a SentencePiece model, or a folder with bpe.model or tokens.txt."
    raise UserError(f"There is no {hub.address(candidate)}.", remedy)


def read_model_tokens(path: Path) -> Tokenizer:
    """The tokens of a trained model. Unlike in `read_tokenizer`, a table gains no symbol and keeps its ids."""
    if path.suffix.lower() != ".txt":
        tokenizer = read_tokenizer(path)
    else:
        symbols = _read_table(path)
        if "#0" in symbols and all(map(_DISAMBIGUATION.fullmatch, symbols[symbols.index("#0") :])):
            del symbols[symbols.index("#0") :]  # these belong to icefall's decoding graphs
        if len(symbols) < 2 or symbols[BLANK_ID] not in _BLANK_NAMES:
            raise UserError(f"{path} does not list {BLANK} as 0, and then the tokens.", "Give the model's own table.")
        tokenizer = Tokenizer([BLANK, *symbols[1:]])
    # icefall spells bytes with ASCII and the letters from U+0100. Languages that use many of those also use é or ü.
    letters = {letter for letter in "".join(tokenizer.symbols) if not letter.isascii()} - {WORD_START}
    if len(letters) > _MOST_EXTENDED_LATIN and min(letters) >= "\u0100" and max(letters) < "\u01c0":
        raise UserError(f"{path} holds icefall's byte-level pieces (bbpe), which are not supported.", _BYTES_REMEDY)
    return tokenizer


def _read_table(path: Path) -> list[str]:
    """The symbols of a `symbol id` table in the order of their ids, or those of a plain list, as ESPnet writes it."""
    lines = list(TextFile(path).lines(keep_blank=True))
    has_ids = sum(len(line.split()) > 1 for _, line in lines) > sum(len(line.split()) == 1 for _, line in lines) / 2
    has_word_mark = any(line.split()[0] in WORD_START_NAMES or WORD_START in line for _, line in lines if line.strip())
    if not has_ids and not has_word_mark:  # a list may hold the space itself
        lines = [(number, WORD_START if line == " " else line) for number, line in lines]
    symbols: dict[int, str] = {}
    seen: set[str] = set()
    for number, line in lines:
        if not (fields := line.split()):
            continue
        if len(fields) > 1 + has_ids or (has_ids and not fields[-1].isdecimal()):
            raise UserError(f"{path}:{number} reads {line[:60]!r}.", _TABLE_REMEDY)
        symbol = WORD_START if has_ids and len(fields) == 1 else fields[0]  # An id alone is the space's.
        index = int(fields[-1]) if has_ids else number
        if index in symbols or symbol in seen:
            raise UserError(f"{path}:{number} repeats a symbol or an id: {line!r}.", "List each of them once.")
        symbols[index] = symbol
        seen.add(symbol)
    return [symbols[index] for index in sorted(symbols)]


def _usable_symbols(listed: list[str], path: Path) -> list[str]:
    blank = next((name for name in _BLANK_NAMES if name in listed), None)
    symbols = [symbol for symbol in listed if symbol != blank and not _DISAMBIGUATION.fullmatch(symbol)]
    if not any(symbol.startswith(WORD_START) for symbol in symbols):
        space = next((name for name in WORD_START_NAMES if name in symbols), None)
        symbols = [WORD_START if symbol == space else symbol for symbol in symbols]
    if all(map(_SPECIAL.fullmatch, symbols)):
        raise UserError(f"{path} lists no tokens to spell with.", _TABLE_REMEDY)
    if UNKNOWN not in symbols:
        symbols = [UNKNOWN if symbol in ("<UNK>", "[UNK]") else symbol for symbol in symbols]
    return [BLANK, *symbols, *([] if UNKNOWN in symbols else [UNKNOWN])]
