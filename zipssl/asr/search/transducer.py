"""Batched transducer searches. Both emit at most one token a frame and never <unk>, as sherpa-onnx does."""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from zipssl.asr.heads.lattice import length_mask
from zipssl.asr.heads.transducer import NO_TOKEN, TransducerHead
from zipssl.asr.search.guide import GUIDED_CANDIDATES, GUIDED_MARGIN, NO_GUIDES, Guides
from zipssl.asr.search.hypothesis import log_add
from zipssl.asr.search.state import FrameSearch, Prefix, SearchState
from zipssl.asr.tokens import BLANK_ID

Choices = tuple[list[float], list[int]]  # A prefix's likeliest next tokens, after their log-probabilities.


@dataclass(frozen=True)
class TransducerSearch(FrameSearch):
    head: TransducerHead
    unknown_id: int | None = None
    blank_penalty: float = 0.0
    beam_size: int | None = None  # None is the greedy search
    per_token: bool = True  # False under a language model, whose bonus already weighs the length

    def start(self, guides: Guides = NO_GUIDES) -> SearchState:
        return SearchState(guides, self.head.context_size, self.per_token)

    def advance(self, states: Sequence[SearchState], frames: Tensor, lengths: Tensor) -> None:
        if self.beam_size is None:
            self._advance_greedy(states, frames, lengths)
        else:
            self._advance_beam(states, frames, lengths, self.beam_size)

    def _advance_greedy(self, states: Sequence[SearchState], frames: Tensor, lengths: Tensor) -> None:
        prefixes = [state.prefixes[0] for state in states]
        emitted, log_probs = (each.cpu() for each in self.greedy_emissions(prefixes, frames, lengths))
        found = emitted.nonzero(as_tuple=True)
        for row, frame, token, log_prob in zip(
            *(each.tolist() for each in (*found, emitted[found], log_probs[found])), strict=True
        ):
            prefixes[row].last = prefixes[row].last.then(token, states[row].num_frames + frame, log_prob)
        for state, length in zip(states, lengths.tolist(), strict=True):
            state.num_frames += length

    def greedy_emissions(self, prefixes: Iterable[Prefix], frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Both (B, T): each frame's token, or a blank; and a token's log-probability."""
        projected = self.head.encoder_proj(frames)
        contexts = self._contexts(prefixes, frames.device)
        predicted = self.head.predict(contexts)
        emitted = torch.zeros(frames.shape[:2], dtype=torch.long, device=frames.device)
        log_probs = torch.zeros(frames.shape[:2], device=frames.device)
        is_real = length_mask(lengths.to(frames.device), frames.shape[1])
        for frame in range(frames.shape[1]):
            logits = self._logits(projected[:, frame], predicted)
            best = logits.argmax(1)
            emits = (best != BLANK_ID) & (best != self.unknown_id) & is_real[:, frame]
            if not frames.is_cpu or emits.any():  # on a GPU, `any` would wait for the device
                emitted[:, frame], log_probs[:, frame] = best * emits, logits.log_softmax(1).amax(1)
                contexts = torch.where(emits[:, None], torch.cat([contexts[:, 1:], best[:, None]], dim=1), contexts)
                predicted = self.head.predict(contexts)
        return emitted, log_probs

    def _advance_beam(self, states: Sequence[SearchState], frames: Tensor, lengths: Tensor, beam_size: int) -> None:
        projected, ends = self.head.encoder_proj(frames), lengths.tolist()
        is_guided = any(state.guides for state in states)
        count = min(max(beam_size, GUIDED_CANDIDATES * is_guided), self.head.vocab_size)
        for frame in range(max(ends)):
            active = [row for row, end in enumerate(ends) if frame < end]
            owners = [row for row in active for _ in states[row].prefixes]
            contexts = self._contexts((each for row in active for each in states[row].prefixes), frames.device)
            log_probs = self._logits(projected[owners, frame], self.head.predict(contexts)).log_softmax(1)
            choices = zip(*(part.tolist() for part in log_probs.topk(count, dim=1)), strict=True)
            for row in active:
                self._step(states[row], choices, beam_size)

    def _step(self, state: SearchState, choices: Iterator[Choices], beam_size: int) -> None:
        """Guides score before the pruning, so that they can save a token that would not enter the beam unaided."""
        extensions: list[tuple[float, Prefix, int, float, tuple[Hashable, ...], float]] = []
        silent, advance, margin = (BLANK_ID, self.unknown_id), state.guides.advance, GUIDED_MARGIN * bool(state.guides)
        for old in state.prefixes:
            log_probs, tokens = next(choices)
            for rank, (log_prob, token) in enumerate(zip(log_probs, tokens, strict=True)):
                if rank >= beam_size and log_prob <= log_probs[0] - margin:
                    break
                guide_state, gain = (old.guide_state, 0.0) if token in silent else advance(old.guide_state, token)
                guide_score = old.guide_score + gain
                extensions.append(
                    (old.acoustic + log_prob + guide_score, old, token, log_prob, guide_state, guide_score)
                )
        merged: dict[int, Prefix] = {}
        for _, old, token, log_prob, guide_state, guide_score in heapq.nlargest(beam_size, extensions, lambda e: e[0]):
            last = old.last if token in silent else old.last.then(token, state.num_frames, log_prob)
            if known := merged.get(last.key):  # It keeps its own times, as it came first and is the likelier.
                known.acoustic = log_add(known.acoustic, old.acoustic + log_prob)
            else:
                merged[last.key] = Prefix(last, guide_state, guide_score, old.acoustic + log_prob)
        state.prefixes = list(merged.values())
        state.num_frames += 1

    def _contexts(self, prefixes: Iterable[Prefix], device: torch.device) -> Tensor:
        size = self.head.context_size
        histories = ([NO_TOKEN] * size + [each.token for each in prefix.last.latest(size)] for prefix in prefixes)
        return torch.tensor([history[-size:] for history in histories], device=device)

    def _logits(self, projected: Tensor, predicted: Tensor) -> Tensor:
        logits = self.head.join(projected + predicted)
        logits[:, BLANK_ID] -= self.blank_penalty
        return logits
