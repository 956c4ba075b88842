"""The interface of a causal encoder that runs one chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from zipssl.models.chunking import Chunking

# Every tensor has a row for each stream, on its first axis, so streams can join and leave a batch at any step.
State = list[Tensor]


class EncoderSteps(ABC):
    chunking: Chunking
    window: int  # filterbank frames or samples that a step reads
    shift: int  # between the windows of two steps

    @abstractmethod
    def stack_sizes(self) -> dict[str, Sequence[int]]:
        """What a runtime needs to build the first state, under the names that icefall's export gives them."""

    @abstractmethod
    def initial_state(self, batch_size: int) -> State: ...

    @abstractmethod
    def __call__(self, inputs: Tensor, lengths: Tensor | None, state: State) -> tuple[Tensor, State]:
        """The output frames (B, T, D) of each stream's next chunk, and the new state.

        inputs: a window of each stream. lengths: (B,), how much of it is real; None for all, as before a stream's end.
        """
