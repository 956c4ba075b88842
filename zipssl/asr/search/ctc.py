"""Greedy and prefix beam search over one utterance's CTC log-probabilities, (frames, vocabulary)."""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from zipssl.asr.search.fusion import Fusion, LmState
from zipssl.asr.search.hypothesis import Hypothesis, log_add
from zipssl.asr.tokens import BLANK_ID

# A language model can favour an unlikely token, so more are tried: this many, within this margin of the best.
_FUSED_CANDIDATES = 16
_FUSED_MARGIN = 12.0


def greedy_search(log_probs: np.ndarray) -> Hypothesis:
    best = log_probs.argmax(axis=1)
    frames = np.flatnonzero((best != BLANK_ID) & (np.diff(best, prepend=BLANK_ID) != 0))
    return Hypothesis(tuple(best[frames].tolist()), tuple(frames.tolist()))


@dataclass(slots=True)
class _Prefix:
    """The alignments of one token sequence so far, split by whether they end in a blank."""

    frames: tuple[int, ...]
    lm_state: LmState
    lm_score: float
    in_blank: float = -math.inf
    in_token: float = -math.inf

    @property
    def acoustic(self) -> float:
        return log_add(self.in_blank, self.in_token)


def prefix_beam_search(log_probs: np.ndarray, beam_size: int, fusion: Fusion | None = None) -> list[Hypothesis]:
    """The likeliest sequences, best first. A score sums over alignments, and includes the language model's."""
    beam: dict[tuple[int, ...], _Prefix] = {(): _Prefix((), LmState(), 0.0, in_blank=0.0)}
    for frame, scores in enumerate(log_probs):
        grown = {}
        for tokens, old in beam.items():
            repeat = old.in_token + float(scores[tokens[-1]]) if tokens else -math.inf
            blank = old.acoustic + float(scores[BLANK_ID])
            grown[tokens] = _Prefix(old.frames, old.lm_state, old.lm_score, blank, repeat)
        candidates = _candidates(scores, beam_size, fusion is not None)
        for tokens, old in beam.items():
            acoustic = old.acoustic
            for token, score in candidates:
                score += old.in_blank if tokens and token == tokens[-1] else acoustic
                if score == -math.inf:
                    continue
                if known := grown.get(longer := (*tokens, token)):
                    if score > known.acoustic:  # The token's time is that of the likelier alignments.
                        known.frames = (*old.frames, frame)
                    known.in_token = log_add(known.in_token, score)
                else:
                    lm_state, lm_score = fusion.advance(old.lm_state, token) if fusion else (old.lm_state, 0.0)
                    grown[longer] = _Prefix((*old.frames, frame), lm_state, old.lm_score + lm_score, in_token=score)
        beam = dict(heapq.nlargest(beam_size, grown.items(), key=lambda item: item[1].acoustic + item[1].lm_score))
    finished = [
        Hypothesis(tokens, end.frames, end.acoustic + end.lm_score + (fusion.finish(end.lm_state) if fusion else 0.0))
        for tokens, end in beam.items()
    ]
    return sorted(finished, key=lambda hypothesis: -hypothesis.score)


def _candidates(scores: np.ndarray, beam_size: int, is_fused: bool) -> list[tuple[int, float]]:
    count = min(max(beam_size, _FUSED_CANDIDATES * is_fused), len(scores) - 1)
    tokens = 1 + np.argpartition(-scores[1:], count - 1)[:count]
    tokens = tokens[np.argsort(-scores[tokens], kind="stable")]
    tokens = tokens[(np.arange(count) < beam_size) | (scores[tokens] > scores.max() - _FUSED_MARGIN)]
    return list(zip(tokens.tolist(), scores[tokens].tolist(), strict=True))
