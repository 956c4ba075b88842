"""The tokenizer and text normalisation of a run: the user's own, an earlier run's, or built from the transcripts."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from finetune.settings import TokenSettings
from finetune.text import Normalisation
from finetune.tokens import Tokenizer, build_tokenizer, read_tokenizer, tokenizer_from_dict
from zipcore.keys import keyed_seed
from zipcore.settings import flag


class Vocabulary:
    def __init__(self, settings: TokenSettings, raw_texts: list[str], resumed: Mapping[str, Any] | None) -> None:
        own_path = settings.bpe_model or settings.lang_dir
        own = read_tokenizer(own_path) if own_path else None
        case = settings.text_case or (own.case if own else "lower")
        self.normalisation = Normalisation(case, settings.keep_punctuation)
        self.texts = [self.normalisation(text) for text in raw_texts]
        # A resume keeps its tokenizer: another version of SentencePiece might build another.
        saved = tokenizer_from_dict(resumed["task"]["tokenizer"]) if resumed else None
        self.tokenizer: Tokenizer = (
            own or saved or build_tokenizer(self.texts, settings.tokens, settings.vocab_size, settings.byte_fallback)
        )
        kind = "subwords" if self.tokenizer.is_subword else "characters"
        kind = "whole words and characters" if self.tokenizer.has_word_tokens else kind
        self.note = f"tokens: {self.tokenizer.vocab_size} {kind}, from {own_path or 'the transcripts'}"
        flags = {flag(name): value for name, value in asdict(settings).items() if name not in ("bpe_model", "lang_dir")}
        checksum = keyed_seed(json.dumps(self.tokenizer.symbols))
        self.identity = {"tokens": f"{self.tokenizer.vocab_size} with checksum {checksum:x}", **flags}
        self.identity["transcripts"] = f"checksum {keyed_seed(*self.texts):x}"
