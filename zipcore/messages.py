"""Messages for the person at the terminal. They go to standard error, which leaves standard output to results."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zipcore.errors import UserError

_log_paths: list[Path] = []


def say(text: str) -> None:
    # A closed pipe or terminal must not end a run that has a log of its own.
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)
    _log(text)


def warn(text: str) -> None:
    say(f"warning: {text}")


@contextmanager
def copying_messages_to(path: Path, with_error: bool = True) -> Iterator[None]:
    """`with_error` also copies the error that ends the block."""
    _log_paths.append(path)
    try:
        yield
    except (UserError, OSError) as error:
        if with_error:
            _log(f"error: {error}")
        raise
    finally:
        _log_paths.remove(path)


def _log(text: str) -> None:
    for path in _log_paths:
        with suppress(OSError), open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def format_bytes(count: float) -> str:
    if count < 999_500:
        return f"{count / 1e3:.3g} kB"
    return f"{count / 1e6:.3g} MB" if count < 999_500_000 else f"{count / 1e9:,.1f} GB"
