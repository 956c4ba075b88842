"""Greedy and prefix beam search over CTC log-probabilities, (frames, vocabulary)."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from zipssl.asr.heads.ctc import CtcHead
from zipssl.asr.search.ctc_arrays import advance_beams
from zipssl.asr.search.fusion import TokenFusion
from zipssl.asr.search.guide import GUIDED_CANDIDATES, GUIDED_MARGIN, NO_GUIDES, Guides
from zipssl.asr.search.hypothesis import Hypothesis, log_add
from zipssl.asr.search.ngrams import extended_key
from zipssl.asr.search.state import FrameSearch, Prefix, SearchState
from zipssl.asr.search.token_table import MOST_TABLE_TOKENS
from zipssl.asr.tokens import BLANK_ID


@dataclass(frozen=True)
class CtcSearch(FrameSearch):
    head: CtcHead
    blank_penalty: float = 0.0
    beam_size: int | None = None  # None is the greedy search

    def start(self, guides: Guides = NO_GUIDES) -> SearchState:
        return SearchState(guides, context_size=1)

    def advance(self, states: Sequence[SearchState], frames: Tensor, lengths: Tensor) -> None:
        by_fusion: dict[Guides, tuple[list[SearchState], list[np.ndarray]]] = {}
        for state, log_probs in zip(states, self.log_probs(frames, lengths), strict=True):
            if self.beam_size is None:
                _advance_greedy(state, log_probs)
            elif _suits_arrays(state.guides, log_probs.shape[1]):
                group = by_fusion.setdefault(state.guides, ([], []))
                group[0].append(state)
                group[1].append(log_probs)
            else:
                _advance_beam(state, log_probs, self.beam_size)
        for guides, group in by_fusion.items():
            advance_beams(*group, self.beam_size or 1, cast(TokenFusion, guides.members[0]))

    def log_probs(self, frames: Tensor, lengths: Tensor) -> list[np.ndarray]:
        """Each row's, copied from the device in one transfer."""
        ends = lengths.tolist()
        scores = self.head(torch.cat([row[:end] for row, end in zip(frames, ends, strict=True)])).numpy(force=True)
        scores[:, BLANK_ID] -= self.blank_penalty
        return np.split(scores, np.cumsum(ends[:-1], dtype=np.intp))


def prefix_beam_search(log_probs: np.ndarray, beam_size: int, guides: Guides = NO_GUIDES) -> list[Hypothesis]:
    """The likeliest sequences, best first. A score sums over alignments, and includes the guides'."""
    _advance_beam(state := SearchState(guides, context_size=1), log_probs, beam_size)
    return list(state.ranked())


def _suits_arrays(guides: Guides, vocab_size: int) -> bool:
    return vocab_size <= MOST_TABLE_TOKENS and [type(each) for each in guides.members] == [TokenFusion]


def _advance_greedy(state: SearchState, log_probs: np.ndarray) -> None:
    if not len(log_probs):
        return
    (prefix,), best = state.prefixes, log_probs.argmax(axis=1)
    before = np.concatenate([[prefix.last.token if prefix.in_token == 0 else BLANK_ID], best[:-1]])
    heard = np.flatnonzero(best != BLANK_ID)
    for frame, token, log_prob in zip(
        heard.tolist(), best[heard].tolist(), log_probs[heard].max(1).tolist(), strict=True
    ):
        if token != before[frame]:
            prefix.last = prefix.last.then(token, state.num_frames + frame, log_prob)
        elif log_prob > prefix.last.log_prob:
            prefix.last = prefix.last._replace(log_prob=log_prob)
    prefix.in_blank, prefix.in_token = (0.0, -math.inf) if best[-1] == BLANK_ID else (-math.inf, 0.0)
    state.num_frames += len(log_probs)


def _advance_beam(state: SearchState, log_probs: np.ndarray, beam_size: int) -> None:
    for scores, candidates in zip(log_probs, _candidates(log_probs, beam_size, bool(state.guides)), strict=True):
        state.prefixes = _step(state, scores, candidates, beam_size)
        state.num_frames += 1


def _step(state: SearchState, scores: np.ndarray, candidates: list[tuple[int, float]], beam_size: int) -> list[Prefix]:
    blank, frame, advance = scores.item(BLANK_ID), state.num_frames, state.guides.advance
    grown: dict[int, Prefix] = {}
    for old in state.prefixes:
        last, repeat = old.last, scores.item(old.last.token)
        in_blank, in_token = old.acoustic + blank, old.in_token + repeat
        if repeat > last.log_prob and in_token > in_blank:
            last = last._replace(log_prob=repeat)
        grown[last.key] = Prefix(
            last, old.guide_state, old.guide_score, log_add(in_blank, in_token), in_blank, in_token
        )
    # A new sequence that is worse than all of a full beam cannot enter it.
    floor = min(map(_total, grown.values())) if len(grown) == beam_size else -math.inf
    for old in state.prefixes:
        last = old.last
        for token, log_prob in candidates:
            score = log_prob + (old.in_blank if token == last.token else old.acoustic)
            if known := grown.get(extended_key(last.key, token)):
                if score > known.acoustic:  # The token's time is that of the likelier alignments.
                    known.last = last.then(token, frame, log_prob)
                known.in_token, known.acoustic = log_add(known.in_token, score), log_add(known.acoustic, score)
                continue
            guide_state, guide_score = advance(old.guide_state, token)
            if score + (guide_score := guide_score + old.guide_score) > floor:
                longer = last.then(token, frame, log_prob)
                grown[longer.key] = Prefix(longer, guide_state, guide_score, score, -math.inf, score)
    return heapq.nlargest(beam_size, grown.values(), key=_total)


def _total(prefix: Prefix) -> float:
    return prefix.acoustic + prefix.guide_score


def _candidates(log_probs: np.ndarray, beam_size: int, is_guided: bool) -> list[list[tuple[int, float]]]:
    """Each frame's likeliest tokens with their log-probabilities, best first."""
    count = min(max(beam_size, GUIDED_CANDIDATES * is_guided), log_probs.shape[1] - 1)
    tokens = 1 + np.argpartition(-log_probs[:, 1:], count - 1)[:, :count]
    order = np.argsort(-np.take_along_axis(log_probs, tokens, 1), kind="stable")
    scores = np.take_along_axis(log_probs, tokens := np.take_along_axis(tokens, order, 1), 1)
    counts = np.maximum(beam_size, (scores > log_probs.max(1, keepdims=True) - GUIDED_MARGIN).sum(1))
    rows = zip(tokens.tolist(), scores.tolist(), counts.tolist(), strict=True)
    return [list(zip(row_tokens[:kept], row_scores, strict=False)) for row_tokens, row_scores, kept in rows]
