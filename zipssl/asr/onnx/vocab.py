"""bpe.vocab, with which sherpa-onnx splits the words of its own hot words into tokens."""

import base64

import sentencepiece

from zipssl.asr.text import WORD_START
from zipssl.asr.tokens import Tokenizer


def vocab_table(tokenizer: Tokenizer) -> str | None:
    """Each piece with its score. None for a table that marks no words, whose characters sherpa-onnx finds unaided."""
    if not any(symbol.startswith(WORD_START) for symbol in tokenizer.symbols):
        return None
    scores = dict.fromkeys(tokenizer.symbols, -1.0)  # Equal scores choose the fewest pieces.
    if model := tokenizer.to_dict().get("sentencepiece"):
        processor = sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(str(model)))
        scores = {processor.id_to_piece(index): processor.get_score(index) for index in range(len(processor))}
    return "".join(f"{piece}\t{score:.6g}\n" for piece, score in scores.items())
