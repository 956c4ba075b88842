"""Batched transducer searches. Both emit at most one token a frame and never <unk>, as sherpa-onnx does."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from zipssl.asr.heads.lattice import length_mask
from zipssl.asr.heads.transducer import NO_TOKEN, TransducerHead
from zipssl.asr.search.hypothesis import Hypothesis, log_add
from zipssl.asr.tokens import BLANK_ID


@dataclass(frozen=True)
class TransducerSearch:
    head: TransducerHead
    unknown_id: int | None = None
    blank_penalty: float = 0.0

    def greedy(self, frames: Tensor, lengths: Tensor) -> list[Hypothesis]:
        emitted = self.greedy_emissions(frames, lengths).cpu()
        return [Hypothesis(tuple(row[row > 0].tolist()), tuple(row.nonzero()[:, 0].tolist())) for row in emitted]

    def greedy_emissions(self, frames: Tensor, lengths: Tensor) -> Tensor:
        """(B, T): each frame's token, or a blank."""
        projected = self.head.encoder_proj(frames)
        contexts = self._contexts([()] * len(frames), frames.device)
        predicted = self.head.predict(contexts)
        emitted = torch.zeros(frames.shape[:2], dtype=torch.long, device=frames.device)
        is_real = length_mask(lengths, frames.shape[1])
        for frame in range(frames.shape[1]):
            best = self._logits(projected[:, frame], predicted).argmax(1)
            emits = (best != BLANK_ID) & (best != self.unknown_id) & is_real[:, frame]
            if not frames.is_cpu or emits.any():  # on a GPU, `any` would wait for the device
                emitted[:, frame] = best * emits
                contexts = torch.where(emits[:, None], torch.cat([contexts[:, 1:], best[:, None]], dim=1), contexts)
                predicted = self.head.predict(contexts)
        return emitted

    def modified_beam(self, frames: Tensor, lengths: Tensor, beam_size: int) -> list[list[Hypothesis]]:
        """Each utterance's beam, ranked as icefall ranks it: by log-probability over tokens plus context size."""
        projected, ends = self.head.encoder_proj(frames), lengths.tolist()
        beams = [[Hypothesis()] for _ in ends]
        for frame in range(max(ends)):
            active = [index for index, end in enumerate(ends) if frame < end]
            owners = [index for index in active for _ in beams[index]]
            hypotheses = [hypothesis for index in active for hypothesis in beams[index]]
            predicted = self.head.predict(self._contexts((each.tokens for each in hypotheses), frames.device))
            log_probs = self._logits(projected[owners, frame], predicted).log_softmax(1)
            scores, tokens = (part.tolist() for part in log_probs.topk(min(beam_size, log_probs.shape[1]), dim=1))
            choices = iter(zip(scores, tokens, strict=True))
            for index in active:
                extensions = [
                    (hypothesis.score + score, token, hypothesis)
                    for hypothesis in beams[index]
                    for score, token in zip(*next(choices), strict=True)
                ]
                extensions.sort(key=lambda extension: -extension[0])
                beams[index] = self._merge(extensions[:beam_size], frame)
        context_size = self.head.context_size
        return [sorted(beam, key=lambda each: -each.score / (len(each.tokens) + context_size)) for beam in beams]

    def _merge(self, extensions: list[tuple[float, int, Hypothesis]], frame: int) -> list[Hypothesis]:
        """Equal sequences add their probabilities, and keep the times of the first, which is the likeliest."""
        merged: dict[tuple[int, ...], Hypothesis] = {}
        for score, token, (tokens, frames, _) in extensions:
            if token not in (BLANK_ID, self.unknown_id):
                tokens, frames = (*tokens, token), (*frames, frame)
            if known := merged.get(tokens):
                frames, score = known.frames, log_add(known.score, score)
            merged[tokens] = Hypothesis(tokens, frames, score)
        return list(merged.values())

    def _contexts(self, histories: Iterable[tuple[int, ...]], device: torch.device) -> Tensor:
        size = self.head.context_size
        first = (*[NO_TOKEN] * (size - 1), BLANK_ID)
        return torch.tensor([(first + history[-size:])[-size:] for history in histories], device=device)

    def _logits(self, projected: Tensor, predicted: Tensor) -> Tensor:
        logits = self.head.join(projected + predicted)
        logits[:, BLANK_ID] -= self.blank_penalty
        return logits
