"""`python -m ssl.pretrain`."""

from zipssl.pretrain.settings import PretrainSettings
from zipssl.train.command import TrainCommand

COMMAND = TrainCommand("pretrain", PretrainSettings, "zipssl.pretrain.task:PretrainTask")

if __name__ == "__main__":
    COMMAND.main()
