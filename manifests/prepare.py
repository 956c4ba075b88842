"""`python -m manifests.prepare`: a corpus in any form in, lhotse cuts for train, dev and test out."""

import shlex

from manifests.output import LEFT_OUT_FILE
from manifests.results import LedgerResult, PrepareResult, describe_split
from manifests.settings import PrepareSettings
from zipssl.command import Command
from zipssl.messages import format_count
from zipssl.storage.settings import current_storage


def run(settings: PrepareSettings) -> PrepareResult:
    from manifests.preparing.steps import prepare

    return prepare(settings)


def describe(result: PrepareResult) -> str:
    lines = [describe_split("train", result["train"]), describe_split("dev", result["dev"])]
    if result["held_out_by"]:
        lines[-1] += f"; held out by {result['held_out_by']}"
    if "ledger" in result:  # `zipssl run` may show a result that an earlier release stored.
        lines += [describe_split(split, size) for split, size in result["test_sets"].items()]
        lines += _describe_ledger(result["ledger"])
    if labels := result["labels"]:
        classes = format_count(labels["num_classes"], "class", "classes")
        lines.append(f"Imported labels of {classes} at {labels['rate_hz']} Hz.")
    next_stage = "ssl.pretrain" if labels else "ssl.kmeans"
    if not result["train"]["cuts"]:
        next_stage = "finetune.decode --checkpoint FILE"
    folder = result["manifest_dir"]
    flag = "" if folder == PrepareSettings.manifest_dir else f" --manifest-dir {folder}"
    if hosts := current_storage().allow_hosts:
        flag += f" --allow-hosts {shlex.quote(','.join(hosts))}"
    return "\n".join([*lines, f"Wrote {folder}. Next: python -m {next_stage}{flag}"])


def _describe_ledger(ledger: LedgerResult) -> list[str]:
    lines = []
    for noun, counts in {"audio file": ledger["audio_files"], "transcript": ledger["transcripts"]}.items():
        kept = f"{counts['train']:,} in train, {counts['dev']:,} in dev, {counts['test']:,} in test"
        lines.append(f"{format_count(counts['found'], noun)}: {kept}, {sum(counts['left_out'].values()):,} left out")
        lines += [f"  {count:,}: {reason}" for reason, count in counts["left_out"].items()]
    if count := ledger["num_unread_files"]:
        more = f", and {count - 5:,} more in {LEFT_OUT_FILE}" if count > 5 else ""
        lines.append(f"{format_count(count, 'text file')} not read: {', '.join(ledger['unread_files'][:5])}{more}")
    return lines


COMMAND = Command(PrepareSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
