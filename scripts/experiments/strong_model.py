"""Our CTC search on a strong model's outputs: `python -m scripts.experiments.strong_model LIBRISPEECH_DIR OUT`

What a CPU trains here gets most words wrong, which hides what hot words and confidences do for a good recogniser.
wav2vec 2.0 was not trained on dev/. Its log-probabilities are kept in OUT.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from scripts.experiments.corpora import utterances
from scripts.experiments.decoding import HOT_WORD_SCORES, rare_words, show_recall
from zipssl.asr import scoring
from zipssl.asr.search.ctc import prefix_beam_search
from zipssl.asr.search.guide import Guides
from zipssl.asr.search.hot_words import HotWords, parse_phrases
from zipssl.asr.text import WORD_START, Normalisation
from zipssl.asr.tokens import Tokenizer
from zipssl.asr.transcript import timed_words
from zipssl.audio.io import read_audio
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.files import atomic_write

MODEL, BEAM_SIZE, FRAME_S = "facebook/wav2vec2-base-960h", 4, 0.02


def main(librispeech: str, out: str) -> None:
    rows, normalise = utterances(Path(librispeech, "dev")), Normalisation()
    processor, path = transformers.AutoProcessor.from_pretrained(MODEL), Path(out, "strong-model.npz")
    if not path.exists():
        model = transformers.AutoModelForCTC.from_pretrained(MODEL)
        inputs = (processor(read_audio(row[0]), sampling_rate=SAMPLE_RATE, return_tensors="pt") for row in rows)
        with torch.inference_mode(), atomic_write(path) as file:
            np.savez(file, *(model(**each).logits[0].log_softmax(1).numpy() for each in inputs))
    with np.load(path) as arrays:
        log_probs = list(arrays.values())
    symbols = processor.tokenizer.convert_ids_to_tokens(range(log_probs[0].shape[1]))
    tokenizer = Tokenizer([symbol.lower().replace("|", WORD_START) for symbol in symbols])
    references = [normalise(text) for _, _, text in rows]
    listed = rare_words(Path(librispeech), references)
    for score in (0.0, *HOT_WORD_SCORES):
        guides = Guides(HotWords(parse_phrases(listed), tokenizer, normalise, score) if score else None)
        found = [prefix_beam_search(each, BEAM_SIZE, guides)[0] for each in log_probs]
        texts = [tokenizer.decode(each.tokens) for each in found]
        alignments = list(map(scoring.align, references, texts))
        title = f"score {score}, WER {scoring.error_rate(references, texts, 'wer'):.2f}%"
        show_recall(title, [pair for pairs in alignments for pair in pairs], listed)
        if not score:
            words = [word for each in found for word in timed_words(each, tokenizer, FRAME_S, 0, np.inf)]
            print(scoring.errors_by_confidence(alignments, [word.confidence for word in words]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
