"""CTC's prefix beam search under a language model of few tokens, on arrays: a whole batch takes a frame at once.

It keeps the same hypotheses as the search in `ctc`, but tries every token, and a wide beam costs little.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from zipssl.asr.search.fusion import LmState, TokenFusion
from zipssl.asr.search.ngrams import extended_key
from zipssl.asr.search.state import Emission, Prefix, SearchState
from zipssl.asr.tokens import BLANK_ID

# A `Prefix`, with its last `Emission`. `previous` is a place in the earlier beams, as frame x beam size + slot;
# or -1 - slot, if the prefix had that slot at the start and has not grown since.
_SLOT = np.dtype(
    [
        *((name, np.float64) for name in ("in_blank", "in_token", "guide_score", "log_prob")),
        *((name, np.uint64) for name in ("key", "parent_key")),
        *((name, np.int32) for name in ("token", "frame", "previous", "context")),
    ]
)
_NO_KEY, _NO_PARENT_KEY = 1, 2  # They must not match each other, or the empty sequence's 0.
_EMPTY_SLOT = (-math.inf, -math.inf, 0.0, 0.0, _NO_KEY, _NO_PARENT_KEY, BLANK_ID, 0, 0, 0)


def advance_beams(
    states: Sequence[SearchState], log_probs: Sequence[np.ndarray], beam_size: int, fusion: TokenFusion
) -> None:
    """Give each state its (frames, vocabulary)."""
    rows = sorted((row for row, each in enumerate(log_probs) if len(each)), key=lambda row: -len(log_probs[row]))
    if not rows:
        return
    lengths = np.array([len(log_probs[row]) for row in rows])
    scores = np.zeros((lengths[0], len(rows), log_probs[0].shape[1]))
    for place, row in enumerate(rows):
        scores[: lengths[place], place] = log_probs[row]
    with fusion.table.in_use():
        beams = [_as_slots([states[row].prefixes for row in rows], beam_size, fusion)]
        for frame, count in enumerate((lengths > np.arange(lengths[0])[:, None]).sum(axis=1).tolist()):
            beams.append(_step(beams[-1][:count], scores[frame, :count], frame, fusion))
        for place, row in enumerate(rows):
            states[row].prefixes = _as_prefixes(beams[: lengths[place] + 1], place, states[row], fusion)
            states[row].num_frames += int(lengths[place])


def _step(old: np.ndarray, scores: np.ndarray, frame: int, fusion: TokenFusion) -> np.ndarray:
    """From the beams (B, K) and a frame's log-probabilities (B, V) to the next beams."""
    (count, size), width = old.shape, scores.shape[1]
    rows, acoustic = np.arange(count)[:, None], np.logaddexp(old["in_blank"], old["in_token"])
    repeat, same = scores[rows, old["token"]], old.copy()
    same["in_blank"], same["in_token"] = acoustic + scores[:, BLANK_ID, None], old["in_token"] + repeat
    is_peak = (repeat > old["log_prob"]) & (same["in_token"] > same["in_blank"])
    np.copyto(same["log_prob"], repeat, where=is_peak)

    longer = acoustic[:, :, None] + scores[:, None]
    longer[rows, np.arange(size), old["token"]] = old["in_blank"] + repeat
    # A longer sequence that the beam already holds adds its alignments to that one.
    row, slot, parent = np.nonzero(old["parent_key"][:, :, None] == old["key"][:, None])
    known = same[row, slot]
    added, longer[row, parent, known["token"]] = longer[row, parent, known["token"]], -np.inf
    is_likelier = added > np.logaddexp(known["in_blank"], known["in_token"])
    known["in_token"] = np.logaddexp(known["in_token"], added)
    for name, value in (("previous", frame * size + parent), ("frame", frame), ("log_prob", repeat[row, slot])):
        np.copyto(known[name], value, casting="unsafe", where=is_likelier)
    same[row, slot] = known

    guide_scores = fusion.scores_after(old["context"]) + old["guide_score"][:, :, None]
    totals = longer + guide_scores
    totals[:, :, BLANK_ID] = np.logaddexp(same["in_blank"], same["in_token"]) + old["guide_score"]
    totals = totals.reshape(count, -1)
    best = np.argpartition(totals, -size, axis=1)[:, -size:]
    sources, tokens = np.divmod(best, width)
    new, is_empty = same[rows, sources], totals[rows, best] == -np.inf

    row, slot = np.nonzero((tokens != BLANK_ID) & ~is_empty)
    grown, source, token = new[row, slot], sources[row, slot], tokens[row, slot]
    grown["in_blank"], grown["in_token"] = -np.inf, longer[row, source, token]
    grown["guide_score"], grown["log_prob"] = guide_scores[row, source, token], scores[row, token]
    grown["parent_key"] = grown["key"]
    grown["key"] = extended_key(grown["key"], token.astype(np.uint64))
    grown["token"], grown["frame"], grown["previous"] = token, frame, frame * size + source
    grown["context"] = fusion.contexts_after(grown["context"], token)
    new[row, slot], new[is_empty] = grown, _EMPTY_SLOT
    return new


def _as_slots(beams: Sequence[list[Prefix]], size: int, fusion: TokenFusion) -> np.ndarray:
    slots = np.array([[_EMPTY_SLOT] * size] * len(beams), _SLOT)
    histories = [cast(LmState, each.guide_state[0]).history for beam in beams for each in beam]
    contexts = iter(fusion.table.contexts_of(histories).tolist())
    for row, beam in enumerate(beams):
        for slot, each in enumerate(beam):
            last, scores = each.last, (each.in_blank, each.in_token, each.guide_score, each.last.log_prob)
            parent_key = last.previous.key if last.length and last.previous else _NO_PARENT_KEY
            slots[row, slot] = (*scores, last.key, parent_key, last.token, 0, -1 - slot, next(contexts))
    return slots


def _as_prefixes(beams: Sequence[np.ndarray], row: int, state: SearchState, fusion: TokenFusion) -> list[Prefix]:
    """Those of the last of `beams`. `state` is still as it was at the first."""
    size, made = beams[0].shape[1], dict[int, Emission]()

    def emission_at(place: int) -> Emission:
        pending = []
        while place >= 0 and place not in made:
            *_, log_prob, _, _, token, frame, previous, _ = beams[place // size].item(row, place % size)
            pending.append((place, previous, token, state.num_frames + frame, log_prob))
            place = previous
        for place, previous, token, frame, log_prob in reversed(pending):
            if previous < 0:
                made[place] = state.prefixes[-1 - previous].last._replace(log_prob=log_prob)
            else:
                made[place] = made[previous].then(token, frame, log_prob)
        return made[place]

    prefixes = []
    for slot, (in_blank, in_token, guide_score, *_, context) in enumerate(beams[-1][row].tolist()):
        if (acoustic := float(np.logaddexp(in_blank, in_token))) > -math.inf:
            last, lm_state = emission_at((len(beams) - 1) * size + slot), LmState(fusion.table.history_of(context))
            prefixes.append(Prefix(last, (lm_state,), guide_score, acoustic, in_blank, in_token))
    return prefixes
