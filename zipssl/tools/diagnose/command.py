"""`zipssl diagnose CHECKPOINT [OTHER]`."""

from dataclasses import asdict, dataclass
from pathlib import Path

from zipssl.command import Command
from zipssl.config import REQUIRED, option


@dataclass(frozen=True)
class DiagnoseSettings:
    """Measure each module's weights, activations, gradients and importance, and say what is wrong or what changed."""

    checkpoint: Path = option(REQUIRED, "a checkpoint of any task, or one of k2SSL's", positional=True)
    other: Path | None = option(None, "optional: a second one, to rank what changed between them", positional=True)
    manifest_dir: Path | None = option(None, "the model runs on its dev cuts (default: those of its run)")
    label_dir: Path | None = option(None, "their labels, for a pretrained model (default: those of its run)")
    duration: float = option(30.0, "seconds of audio to run the model on", above=0, at_most=3600)
    top: int = option(10, "modules to print; --json has them all", at_least=1)


def diagnose(settings: DiagnoseSettings) -> dict[str, object]:
    from zipssl.tools.diagnose.compare import Comparison, shared_modules
    from zipssl.tools.diagnose.data import load_probe_data
    from zipssl.tools.diagnose.diagnosis import Diagnosis
    from zipssl.tools.diagnose.findings import findings_of, findings_of_pair, is_healthy
    from zipssl.tools.diagnose.loading import InspectedModel
    from zipssl.tools.diagnose.text import describe_comparison, describe_diagnosis, describe_findings

    data_flags, top = (settings.duration, settings.manifest_dir, settings.label_dir), settings.top
    first = InspectedModel(settings.checkpoint)
    if settings.other is None:
        diagnosis = Diagnosis(first, load_probe_data(first, *data_flags))
        result, findings, tables = diagnosis.to_json(), findings_of(diagnosis), describe_diagnosis(diagnosis, top)
    else:
        other = InspectedModel(settings.other)
        shared_modules(first, other)  # refuses models of different sizes before any audio is read
        data, other_data = load_probe_data(first, *data_flags), load_probe_data(other, *data_flags)
        if first.objective == other.objective:
            data = other_data = data if data.task else other_data
        pair = Comparison(Diagnosis(first, data), Diagnosis(other, other_data))
        result, findings, tables = pair.to_json(), findings_of_pair(pair), describe_comparison(pair, top)
    verdict = {"healthy": is_healthy(findings), "findings": [asdict(each) for each in findings]}
    return {**verdict, **result, "top": top, "text": f"{tables}\n\n{describe_findings(findings)}"}


COMMAND = Command(DiagnoseSettings, diagnose, lambda result: str(result["text"]))
