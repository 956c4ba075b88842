"""`zipssl report RUN...`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zipssl.command import Command
from zipssl.config import option
from zipssl.errors import UserError
from zipssl.files import atomic_write

_PAGE_NAME = "report.html"


@dataclass(frozen=True)
class ReportSettings:
    """Draw runs on one HTML page that needs no network. They may be finished, killed or still training."""

    run: tuple[Path, ...] = option((Path("exp"),), "a run's folder, or a folder that holds several", positional=True)
    out: Path | None = option(None, f"the page to write (default: {_PAGE_NAME} in the first RUN)")


def run(settings: ReportSettings) -> dict[str, Any]:
    from zipssl.tools.report.page import render
    from zipssl.tools.report.reading import read_contents

    out = settings.out or settings.run[0] / _PAGE_NAME
    out = out / _PAGE_NAME if out.is_dir() else out
    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out would overwrite {out}, which is not a page", "Give a name that ends in .html")
    contents = read_contents(settings.run)
    page = render(contents)
    try:
        with atomic_write(out) as file:
            file.write(page.encode(errors="backslashreplace"))  # a folder's name need not be Unicode
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}", "Give --out FILE.html in another folder") from error
    return {"report": str(out), "runs": [each.summary() for each in contents.runs], "unreadable": contents.faults}


def describe(result: dict[str, Any]) -> str:
    lines = [
        f"{each['name']}: {each['stage']}, {each['status']}, {each['updates']:,} updates" for each in result["runs"]
    ]
    return "\n".join([*lines, f"wrote {result['report']}"]).encode(errors="backslashreplace").decode()


COMMAND = Command(ReportSettings, run, describe)

if __name__ == "__main__":
    COMMAND.main()
