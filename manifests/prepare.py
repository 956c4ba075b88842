"""`python -m manifests.prepare`: a corpus in any form in, lhotse cuts for train and dev out."""

from manifests.results import PrepareResult, describe_split
from manifests.settings import PrepareSettings
from zipssl.command import Command
from zipssl.messages import format_count


def run(settings: PrepareSettings) -> PrepareResult:
    from manifests.preparing.steps import prepare

    return prepare(settings)


def describe(result: PrepareResult) -> str:
    lines = [describe_split("train", result["train"]), describe_split("dev", result["dev"])]
    if result["held_out_by"]:
        lines[-1] += f"; held out by {result['held_out_by']}"
    if labels := result["labels"]:
        classes = format_count(labels["num_classes"], "class", "classes")
        lines.append(f"Imported labels of {classes} at {labels['rate_hz']} Hz.")
    next_stage = "ssl.pretrain" if labels else "ssl.kmeans"
    folder = result["manifest_dir"]
    flag = "" if folder == PrepareSettings.manifest_dir else f" --manifest-dir {folder}"
    return "\n".join([*lines, f"Wrote {folder}. Next: python -m {next_stage}{flag}"])


COMMAND = Command(PrepareSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
