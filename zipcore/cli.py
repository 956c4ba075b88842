"""What every command shares: flags in, one result out, and a user's mistake as one message with status 2."""

import errno
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from zipcore.errors import UserError
from zipcore.files import strict_json
from zipcore.messages import say, warn
from zipcore.settings import parse

__all__ = ["Command", "JudgingCommand", "progress", "reporting_errors", "say", "warn"]

T = TypeVar("T")
_REMEDIES = {
    errno.ENOSPC: "Free some space, or write to another disk, and repeat the command",
    errno.EDQUOT: "Free some space, or write to another disk, and repeat the command",
    errno.EFBIG: "Raise the limit on file size, or write to another disk, and repeat the command",
    errno.EACCES: "Change its permissions, or use another path",
    errno.EROFS: "Write to another folder",
}


@dataclass(frozen=True)
class Command:
    settings_class: type
    run: Callable[[Any], dict[str, Any]]
    describe: Callable[[dict[str, Any]], str]
    ignored_flags: Mapping[str, str] = field(default_factory=dict)  # flag -> why it means nothing here

    def parse(self, argv: Sequence[str], prog: str) -> tuple[Any, bool]:
        """The settings, and whether `--json` was given."""
        parsed = parse(self.settings_class, argv, prog, self.ignored_flags)
        for name in parsed.ignored:
            warn(f"{name} is ignored: {self.ignored_flags[name]}")
        return parsed.settings, parsed.as_json

    def main(self, argv: Sequence[str] | None = None, prog: str | None = None) -> None:
        with reporting_errors():
            words = sys.argv[1:] if argv is None else [str(word) for word in argv]
            settings, as_json = self.parse(words, prog or _invocation())
            with redirect_stdout(sys.stderr):  # a chatty library must not spoil the JSON
                result = self.run(settings)
            if isinstance(sys.stdout, io.TextIOWrapper):  # a transcript need not fit the locale
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
            # An empty result is that of a rank or shard that leaves the reporting to another.
            if result:
                print(json.dumps(strict_json(result), ensure_ascii=False) if as_json else self.describe(result))


@dataclass(frozen=True)
class JudgingCommand(Command):
    """Reports in full, and only then ends with status 1, so that `check && pretrain` stops at a fault."""

    has_failed: Callable[[dict[str, Any]], bool] = field(kw_only=True)

    def main(self, argv: Sequence[str] | None = None, prog: str | None = None) -> None:
        result: dict[str, Any] = {}

        def run_and_keep(settings: Any) -> dict[str, Any]:
            result.update(self.run(settings))
            return result

        Command(self.settings_class, run_and_keep, self.describe, self.ignored_flags).main(argv, prog)
        if result and self.has_failed(result):
            raise SystemExit(1)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        say(f"error: {error}")
        raise SystemExit(2) from None
    except BrokenPipeError:
        raise SystemExit(141) from None
    except OSError as error:
        say(f"error: {explain_os_error(error)}")
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        say("interrupted")
        raise SystemExit(130) from None


def explain_os_error(error: OSError) -> UserError:
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return UserError(cause, _REMEDIES.get(error.errno or 0, "Check the path, and repeat the command"))


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Draw a bar on a terminal; a log file gets nothing."""
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total=total, console=Console(stderr=True), transient=True)


def _invocation() -> str:
    words = sys.orig_argv
    return f"python -m {words[words.index('-m') + 1]}" if "-m" in words[:-1] else Path(sys.argv[0]).name
