"""The tokenizer and text normalisation of a run: the user's own, an earlier run's, or built from the transcripts."""

import json
from dataclasses import asdict

from finetune.settings import TokenSettings
from zipssl import hub
from zipssl.asr.record import AsrRecord
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import build_tokenizer, read_tokenizer
from zipssl.checkpoint import Checkpoint
from zipssl.errors import UserError
from zipssl.messages import format_examples
from zipssl.rng import keyed_seed

_PATH_FLAGS = ("bpe_model", "lang_dir")  # these files may move, so a resume compares their tokens
_MAX_LOST_SHARE = 0.05


class Vocabulary:
    def __init__(
        self, settings: TokenSettings, raw_texts: list[str], resumed: Checkpoint | None, kept: AsrRecord | None = None
    ) -> None:
        """`kept` is the record of heads that the run goes on with. It gives the tokens, and the text's defaults."""
        source = "--init" if kept else settings.own_path and hub.address(settings.own_path)
        own = kept.tokenizer if kept else read_tokenizer(settings.own_path) if settings.own_path else None
        usual = kept.normalisation if kept else Normalisation(own.case if own else "lower")
        case = settings.text_case or usual.case
        # A resume keeps its saved tokenizer and normalisation version, which a later release might change.
        saved = AsrRecord.from_dict(resumed.task) if resumed else None
        self.normalisation = Normalisation(
            case,
            settings.keep_punctuation or usual.keep_punctuation,
            settings.language or usual.language,
            settings.keep_markup or usual.keep_markup,
            (saved.normalisation if saved else usual).version,
        )
        self.texts = [self.normalisation(text) for text in raw_texts]
        choices = settings.tokens, settings.vocab_size, settings.byte_fallback
        self.tokenizer = own or (saved.tokenizer if saved else build_tokenizer(self.texts, *choices))
        self.notes = self._check_fit(source, is_new=not resumed) if source else []
        if markup := self.normalisation.describe_markup(raw_texts):
            self.notes.append(f"train: {markup} (see --keep-markup)")
        if not self.normalisation.language and case != "keep" and any("ı" in text or "İ" in text for text in raw_texts):
            self.notes.append("warning: the text has ı or İ; if it is Turkish or Azeri, give --language tr or az")
        self.summary = (
            f"tokens: {self.tokenizer.vocab_size} {self.tokenizer.kind_name}, from {source or 'the transcripts'}"
        )
        self.identity_flags = {name: value for name, value in asdict(settings).items() if name not in _PATH_FLAGS}
        self.identity_data: dict[str, int | str] = {
            "token_count": self.tokenizer.vocab_size,
            "tokens": f"{keyed_seed(json.dumps(self.tokenizer.symbols)):x}",
            "transcripts": f"{keyed_seed(*self.texts):x}",
        }

    def _check_fit(self, source: str, is_new: bool) -> list[str]:
        """Refuses a new run whose own tokens cannot spell much of the text, and warns of a smaller loss."""
        if not (lost := self.tokenizer.lost_characters(self.texts)):
            return []
        share = lost.total() / sum(map(len, self.texts))
        names = format_examples(["the space" if each == " " else repr(each) for each, _ in lost.most_common()])
        text = f"the tokens of {source} cannot spell {share:.1%} of the transcripts' characters: {names}"
        if is_new and share > _MAX_LOST_SHARE:
            remedy = "Add those (the space is ▁), check --text-case and --language, or leave the tokens to be built"
            raise UserError(text, remedy)
        return [f"warning: {text}"]
