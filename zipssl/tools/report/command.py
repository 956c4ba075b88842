"""`zipssl report RUN...`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, cast

from zipssl.command import Command
from zipssl.config import option
from zipssl.errors import UserError
from zipssl.files import atomic_write
from zipssl.messages import format_count, warn

_PAGE_NAME = "report.html"


@dataclass(frozen=True)
class ReportSettings:
    """Draw runs on one HTML page that needs no network. They may be finished, killed or still training."""

    run: tuple[Path, ...] = option((Path("exp"),), "a run's folder, or a folder that holds several", positional=True)
    out: Path | None = option(None, f"the page to write (default: {_PAGE_NAME} in the first RUN)")


class ReportResult(TypedDict):
    report: str
    runs: list[dict[str, object]]
    unreadable: list[str]


def write_report(settings: ReportSettings) -> ReportResult:
    from zipssl.tools.report.page import render_page
    from zipssl.tools.report.run_logs import read_labels, read_runs

    out = settings.out or settings.run[0] / _PAGE_NAME
    out = out / _PAGE_NAME if out.is_dir() else out
    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out would overwrite {out}, which is not a page", "Give a name that ends in .html")
    unreadable: list[str] = []
    runs = read_runs(settings.run, unreadable)
    page = render_page(runs, read_labels(settings.run, runs, unreadable), unreadable)
    for message in unreadable:
        warn(message)
    try:
        with atomic_write(out) as file:
            file.write(page.encode(errors="backslashreplace"))  # a folder's name need not be valid Unicode
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}", "Give --out FILE.html in another folder") from error
    return {"report": str(out), "runs": [run.summary() for run in runs], "unreadable": unreadable}


def describe_report(result: ReportResult) -> str:
    lines = [
        f"{run['name']}: {run['stage']}, {run['status']}, {format_count(cast(int, run['updates']), 'update')}"
        for run in result["runs"]
    ]
    return "\n".join([*lines, f"wrote {result['report']}"]).encode(errors="backslashreplace").decode()


COMMAND = Command(ReportSettings, write_report, describe_report)
