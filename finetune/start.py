"""Whether a run keeps the heads and tokens of the recogniser that `--init` names."""

from finetune.settings import FinetuneSettings
from finetune.vocabulary import Vocabulary
from zipssl import hub
from zipssl.asr import icefall
from zipssl.asr.record import AsrRecord
from zipssl.asr.tokens import SentencePieceTokenizer, Tokenizer, read_tokenizer
from zipssl.checkpoint import Checkpoint
from zipssl.errors import UserError
from zipssl.models.pretrained import SavedEncoder

_REMEDY = "Drop that, or give --keep-heads 0 for new heads"


class Start:
    """`kept` describes the heads that are kept, if any are. `init` then holds them under our names."""

    def __init__(
        self, settings: FinetuneSettings, init: SavedEncoder | None, resumed: Checkpoint | None, raw_texts: list[str]
    ) -> None:
        self._settings, self.init = settings, init
        self.notes: list[str] = []
        self.kept: AsrRecord | None = None
        if resumed:
            is_kept = resumed.settings.get("keep_heads") if settings.keep_heads is None else settings.keep_heads
            self.kept = AsrRecord.from_dict(resumed.task) if is_kept else None
        elif settings.keep_heads or (settings.keep_heads is None and init and init.toolkit == "icefall"):
            try:
                recogniser, kept = self._recogniser(init)
                self.vocabulary = Vocabulary(settings.text, raw_texts, None, kept)
                self.init, self.kept = recogniser, kept
                return
            except UserError as error:
                if settings.keep_heads:
                    raise
                self.notes = [f"warning: the heads of --init are not kept, as {error}"] * (
                    not settings.text.builds_tokens
                )
        self.vocabulary = Vocabulary(settings.text, raw_texts, resumed, self.kept)
        if _recogniser_checkpoint(init) and settings.keep_heads is None and not settings.text.builds_tokens:
            self.notes.append("--init is a recogniser; --keep-heads 1 would take its tokens and its choice of heads")

    def _recogniser(self, init: SavedEncoder | None) -> tuple[SavedEncoder, AsrRecord]:
        settings, text = self._settings, self._settings.text
        if text.builds_tokens:
            raise UserError("--tokens, --vocab-size or --byte-fallback asks for new tokens", _REMEDY)
        if init and init.toolkit == "icefall":
            init = icefall.with_heads(init, self._icefall_tokens(init), settings.heads.attention_decoder_num_heads)
        if not (init and (checkpoint := _recogniser_checkpoint(init))):
            raise UserError("--keep-heads needs a recogniser", "Give --init a fine-tuned or icefall checkpoint")
        kept, rate_hz = AsrRecord.from_dict(checkpoint.task), round(1 / init.config.output_frame_s)
        if init.toolkit != "icefall" and text.own_path:
            _check_same(read_tokenizer(text.own_path), kept.tokenizer, settings, init)
        if settings.output_rate not in (None, rate_hz):
            raise UserError(f"they run at {rate_hz} Hz, and --output-rate is {settings.output_rate}", _REMEDY)
        return init, kept

    def _icefall_tokens(self, init: SavedEncoder) -> Tokenizer:
        own_path = self._settings.text.own_path
        try:
            tokenizer, path = icefall.find_tokens(init)
        except UserError:
            if not own_path:
                raise
            tokenizer, path = icefall.read_tokens(init, own_path), own_path
            self.notes.append(f"{hub.address(path)} is taken for the tokens of --init; if not, give --keep-heads 0")
        if own_path:
            _check_same(own := icefall.read_tokens(init, own_path), tokenizer, self._settings, init)
            tokenizer, path = own, own_path
        if tokenizer.is_subword and not isinstance(tokenizer, SentencePieceTokenizer):
            self.notes.append(
                f"warning: {hub.address(path)} lacks the pieces' scores, so words are split by longest match, "
                "and not as the heads learnt them; give --bpe-model"
            )
        return tokenizer


def _recogniser_checkpoint(init: SavedEncoder | None) -> Checkpoint | None:
    return init.checkpoint if init and init.checkpoint and init.checkpoint.stage == "finetune" else None


def _check_same(own: Tokenizer, kept: Tokenizer, settings: FinetuneSettings, init: SavedEncoder) -> None:
    if own.symbols != kept.symbols:
        raise UserError(f"{settings.text.own_path} holds other tokens than those of {init.name}", _REMEDY)
