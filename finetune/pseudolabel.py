"""Transcribe untranscribed cuts with a teacher, into a manifest dir for fine-tuning."""

from finetune.pseudolabelling.result import PseudolabelResult, describe
from finetune.pseudolabelling.settings import PseudolabelSettings
from zipssl.command import Command


def run(settings: PseudolabelSettings) -> PseudolabelResult:
    from finetune.pseudolabelling.steps import pseudolabel  # it imports torch

    return pseudolabel(settings)


COMMAND = Command(PseudolabelSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
