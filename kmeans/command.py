"""`python -m ssl.kmeans`: frame labels for pretraining."""

from kmeans.result import KmeansResult, describe
from kmeans.settings import KmeansSettings
from zipssl.command import Command
from zipssl.processes import is_first_process


def run(settings: KmeansSettings) -> KmeansResult | None:
    from kmeans.steps import run_steps  # not needed for --help

    result = run_steps(settings)
    return result if is_first_process() else None


COMMAND = Command(KmeansSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
