"""Choosing a language model's scale and bonus on dev. The encoder runs once, and only the search is repeated."""

import functools
import math

import numpy as np
from scipy.optimize import minimize

from finetune.references import References
from zipssl.asr import scoring
from zipssl.asr.recognizer import Recognizer
from zipssl.asr.transcript import join_texts
from zipssl.audio.rates import SAMPLE_RATE
from zipssl.data.batching import batches
from zipssl.messages import say

_MOST_AUDIO_S = 600.0
_MOST_TRIALS = 18
_STARTS = ((0.2, 0.5), (0.5, 1.0), (1.0, 2.5), (2.0, 5.0))  # A larger scale needs a larger bonus.
_FIRST_STEPS = np.array([(0.0, 0.0), (0.2, 0.5), (0.0, 1.5)])


def tune_lm(recognizer: Recognizer, dev: References) -> None:
    """Leaves the recogniser with the weights that gave the fewest errors."""
    step = math.ceil(int(dev.corpus.num_samples[dev.rows].sum()) / SAMPLE_RATE / _MOST_AUDIO_S)
    dev = dev.subset(slice(None, None, step))
    pieces = ((index, piece) for index, clip in enumerate(dev.clips()) for _, piece in recognizer.pieces([clip]))
    encoded = [
        ([index for index, _ in batch], recognizer.encode([piece for _, piece in batch]))
        for batch in batches(pieces, recognizer.max_duration_s)
    ]

    @functools.cache
    def errors(scale: float, bonus: float) -> float:
        recognizer.set_lm_weights(scale, bonus)
        texts: list[list[str]] = [[] for _ in dev.texts]
        for owners, batch in encoded:
            for index, best in zip(owners, recognizer.search_encoded(batch), strict=True):
                texts[index].append(recognizer.tokenizer.decode(best.tokens))
        mer, cer = (scoring.error_rate(dev.texts, list(map(join_texts, texts)), unit) for unit in ("mer", "cer"))
        say(f"--lm-scale {scale:g} --lm-bonus {bonus:g}: MER {mer:.1f}%, CER {cer:.1f}%")
        return scoring.error_to_minimise(cer, mer)

    def rounded(point: np.ndarray) -> tuple[float, float]:
        return round(float(point[0]), 2), round(float(point[1]), 1)

    given = (recognizer.settings.lm_scale, recognizer.settings.lm_bonus)
    start = np.array(min([given, *_STARTS], key=lambda point: errors(*point)))
    options = {"initial_simplex": start + _FIRST_STEPS, "maxfev": _MOST_TRIALS, "xatol": 0.1, "fatol": 0.1}
    bounds = [(0, None), (None, None)]
    found = minimize(lambda point: errors(*rounded(point)), start, method="Nelder-Mead", bounds=bounds, options=options)
    recognizer.set_lm_weights(*rounded(found.x))
