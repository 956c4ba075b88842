"""`zipssl diagnose CHECKPOINT [OTHER]`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from zipssl.command import Command
from zipssl.config import REQUIRED, option
from zipssl.tools.diagnose.text import describe


@dataclass(frozen=True)
class DiagnoseSettings:
    """Measure each module's weights, activations, gradients and importance, and say what is wrong or what changed."""

    checkpoint: Path = option(REQUIRED, "a checkpoint of either stage, or one of k2SSL's", positional=True)
    other: Path | None = option(None, "optional: a second one, to rank what changed between them", positional=True)
    manifest_dir: Path | None = option(None, "the cuts to run the model on (default: those of its run)")
    label_dir: Path | None = option(None, "their labels, for a pretrained model (default: those of its run)")
    duration: float = option(30.0, "seconds of audio to run the model on", above=0, at_most=3600)
    top: int = option(10, "modules to print; --json has them all", at_least=1)


def run(settings: DiagnoseSettings) -> dict[str, Any]:
    from zipssl.tools.diagnose.compare import Comparison, shared_modules
    from zipssl.tools.diagnose.examine import Examination
    from zipssl.tools.diagnose.findings import findings_of, findings_of_pair
    from zipssl.tools.diagnose.sample import draw_sample
    from zipssl.tools.diagnose.subject import load_subject

    data = settings.duration, settings.manifest_dir, settings.label_dir
    subject = load_subject(settings.checkpoint)
    if settings.other is None:
        exam = Examination(subject, draw_sample(subject, *data))
        figures, findings = exam.figures(), findings_of(exam)
    else:
        other = load_subject(settings.other)
        shared_modules(subject, other)  # refuses before the work
        samples = [draw_sample(subject, *data), draw_sample(other, *data)]
        if subject.has_task_of(other):
            samples = 2 * [samples[0] if samples[0].task else samples[1]]
        comparison = Comparison(Examination(subject, samples[0]), Examination(other, samples[1]))
        figures, findings = comparison.figures(), findings_of_pair(comparison)
    healthy = all(finding.level != "problem" for finding in findings)
    return {"healthy": healthy, "findings": [asdict(each) for each in findings], **figures, "top": settings.top}


COMMAND = Command(DiagnoseSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
