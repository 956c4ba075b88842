"""The tokenizer and text normalisation of a run: the user's own, an earlier run's, or built from the transcripts."""

import json
from dataclasses import asdict

from finetune.settings import TokenSettings
from zipssl.asr.record import AsrRecord
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import build_tokenizer, read_tokenizer
from zipssl.checkpoint import Checkpoint
from zipssl.rng import keyed_seed

_PATH_FLAGS = ("bpe_model", "lang_dir")  # these files may move, so a resume compares their tokens


class Vocabulary:
    def __init__(self, settings: TokenSettings, raw_texts: list[str], resumed: Checkpoint | None) -> None:
        own_path = settings.bpe_model or settings.lang_dir
        own = read_tokenizer(own_path) if own_path else None
        case = settings.text_case or (own.case if own else "lower")
        self.normalisation = Normalisation(case, settings.keep_punctuation)
        self.texts = [self.normalisation(text) for text in raw_texts]
        # A resume keeps its tokenizer: another version of SentencePiece might build another.
        saved = AsrRecord.from_dict(resumed.task).tokenizer if resumed else None
        choices = settings.tokens, settings.vocab_size, settings.byte_fallback
        self.tokenizer = own or saved or build_tokenizer(self.texts, *choices)
        kind = "subwords" if self.tokenizer.is_subword else "characters"
        kind = "whole words and characters" if self.tokenizer.has_word_tokens else kind
        self.note = f"tokens: {self.tokenizer.vocab_size} {kind}, from {own_path or 'the transcripts'}"
        self.identity_flags = {name: value for name, value in asdict(settings).items() if name not in _PATH_FLAGS}
        self.identity_data: dict[str, int | str] = {
            "token_count": self.tokenizer.vocab_size,
            "tokens": f"{keyed_seed(json.dumps(self.tokenizer.symbols)):x}",
            "transcripts": f"{keyed_seed(*self.texts):x}",
        }
