"""Which trained model to use: the flags that decode, transcribe and export share."""

from dataclasses import dataclass
from pathlib import Path

from zipssl.config import option


@dataclass(frozen=True)
class ModelSource:
    checkpoint: Path = option(Path("finetune.pt"), "a fine-tuned model; a bare name is also looked for in exp/finetune")
    avg: int = option(1, "average it with its run's checkpoints before it, this many in all", at_least=1)
