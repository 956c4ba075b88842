"""What a fine-tuned checkpoint holds under "task": all that decoding needs besides the weights."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from zipssl.asr.config import HeadSettings
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import Tokenizer, tokenizer_from_dict
from zipssl.config import from_dict


@dataclass(frozen=True)
class AsrRecord:
    heads: HeadSettings
    tokenizer: Tokenizer
    normalisation: Normalisation
    typical_duration_s: float | None = None  # of the longer training examples; decoding cuts long audio to it
    trained_on: tuple[int, ...] = ()  # `cut_hashes` of training cuts, so that decoding can warn of an overlap

    def to_dict(self) -> dict[str, object]:
        values = vars(self) | {"heads": asdict(self.heads), "normalisation": asdict(self.normalisation)}
        del values["heads"]["transducer_backend"]  # not saved, so that a run can resume on a machine without k2
        return values | {"tokenizer": self.tokenizer.to_dict(), "trained_on": list(self.trained_on)}

    @classmethod
    def from_dict(cls, task: Mapping[str, object]) -> Self:
        """Raises KeyError or TypeError if `task` is not a recogniser's."""
        values = {name: task[name] for name in task.keys() & cls.__dataclass_fields__}
        if isinstance(rule := task["normalisation"], Mapping):
            values["normalisation"] = {"version": 1, **rule}  # version 1 saved no version number
        return from_dict(cls, values | {"tokenizer": tokenizer_from_dict(task["tokenizer"])})
