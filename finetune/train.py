"""`python -m finetune.train`."""

from finetune.settings import FinetuneSettings
from zipssl.train.command import TrainCommand

COMMAND = TrainCommand("finetune", FinetuneSettings, "finetune.task:FinetuneTask")

if __name__ == "__main__":
    COMMAND.main()
