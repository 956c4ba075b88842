"""`python -m manifests.check`: every fault of a manifest dir, its duration statistics, and a clean copy."""

from manifests.results import CheckResult, describe_split
from manifests.settings import CheckSettings
from zipssl.command import Command
from zipssl.messages import format_count


def run(settings: CheckSettings) -> CheckResult:
    from manifests.checking.steps import Checker

    return Checker(settings).run()


def describe(result: CheckResult) -> str:
    lines = [f"{fault['place']}: {fault['kind']}: {fault['message']}" for fault in result["faults"]]
    for split, size in result["splits"].items():
        lines.append(describe_split(split, size))
        if size["duration_s"]:
            lines.append("  duration (s): " + ", ".join(f"{name} {s:.2f}" for name, s in size["duration_s"].items()))
    counts = ", ".join(f"{kind} {count:,}" for kind, count in result["counts"].items())
    lines.append(f"Faults: {counts}." if counts else "No faults.")
    if result["clean_dir"]:
        kept = sum(size["sound_cuts"] for size in result["splits"].values())
        lines.append(f"Wrote {format_count(kept, 'cut')} without a fault to {result['clean_dir']}.")
    elif counts:
        lines.append("To write a copy without them, add --clean-dir DIR.")
    return "\n".join(lines)


COMMAND = Command(CheckSettings, run, describe, has_failed=lambda r: bool(r["num_faults"]) and not r["clean_dir"])

if __name__ == "__main__":
    COMMAND.main()
