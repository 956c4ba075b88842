"""Cut long audio into pieces like a model's training examples, on which it makes the fewest errors."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from zipssl.audio.rates import SAMPLE_RATE
from zipssl.audio.vad import Span, split_at_dips, split_at_gaps, split_at_pauses

MAX_WHOLE_S = 30.0
_PHRASE_S = 3.0  # a model whose examples were shorter has heard only single words or commands
_SHORTEST_WORD_S, _LONGEST_WORD_S = 0.14, 1.5
_NO_SAMPLES = np.zeros(0, np.float32)


def pieces(
    blocks: Iterable[np.ndarray], typical_duration_s: float | None, has_word_tokens: bool = False
) -> Iterator[tuple[tuple[int, bool], np.ndarray]]:
    """((start sample, whether it ends the recording), samples) from 16 kHz blocks. Up to 30 s stays one piece."""
    num_samples = 0

    def counted() -> Iterator[np.ndarray]:
        nonlocal num_samples
        for block in blocks:
            num_samples += len(block)
            yield block

    remaining, opening = counted(), [_NO_SAMPLES]
    for block in remaining:
        opening.append(block)
        if num_samples > MAX_WHOLE_S * SAMPLE_RATE:
            break
    else:
        yield (0, True), np.concatenate(opening)
        return
    whole, limit_s = itertools.chain(opening, remaining), min(typical_duration_s or MAX_WHOLE_S, MAX_WHOLE_S)
    for start, samples in split_at_pauses(whole, limit_s) if limit_s > _PHRASE_S else _words(whole, has_word_tokens):
        yield (start, False), samples
    yield (num_samples, True), _NO_SAMPLES


def _words(blocks: Iterable[np.ndarray], has_word_tokens: bool) -> Iterator[Span]:
    """Pieces for a model that has heard only single words."""
    for start, stretch in split_at_pauses(blocks, MAX_WHOLE_S):
        for first, phrase in split_at_gaps(stretch):
            parts: Iterable[Span] = [(0, phrase)]
            # A cut at a dip may fall inside a word. A model of whole words copes with that; one that spells does not.
            if has_word_tokens and len(phrase) > _LONGEST_WORD_S * SAMPLE_RATE:
                parts = split_at_dips(phrase)
            elif len(phrase) > _PHRASE_S * SAMPLE_RATE:
                parts = split_at_pauses([phrase], _PHRASE_S)
            for offset, part in parts:
                # A model of whole words would hear a word in any click.
                if not has_word_tokens or len(part) >= _SHORTEST_WORD_S * SAMPLE_RATE:
                    yield start + first + offset, part
