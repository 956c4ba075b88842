"""Messages for the person at the terminal. They go to standard error, which leaves standard output to results."""

import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

from zipssl.errors import UserError

T = TypeVar("T")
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


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Draw a progress bar, but only on a terminal."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total=total, console=Console(stderr=True), transient=True)


def format_count(count: float, noun: str, plural: str | None = None) -> str:
    """As in "1 cut" and "2,000 cuts"."""
    number = f"{count:,.0f}" if count >= 1000 else f"{count:.3g}"
    return f"{number} {noun if number == '1' else plural or noun + 's'}"


def format_examples(items: Collection[T], name: Callable[[T], str] = str, limit: int = 10) -> str:
    """As in "a, b and 7 more"."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(name, islice(items, limit))) + rest


def format_duration(seconds: float) -> str:
    if seconds < 99.95:
        return f"{seconds:.3g} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def format_bytes(count: float) -> str:
    if count < 999_500:
        return f"{count / 1e3:.3g} kB"
    return f"{count / 1e6:.3g} MB" if count < 999_500_000 else f"{count / 1e9:,.1f} GB"
