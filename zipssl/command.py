"""What every command shares: flags in, one result out, and a user's mistake as one message with status 2."""

import errno
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from zipssl.config import parse
from zipssl.errors import UserError
from zipssl.files import strict_json, write_json
from zipssl.messages import say, warn

Settings = TypeVar("Settings")
Result = TypeVar("Result")
_REMEDIES = {
    errno.ENOSPC: "Free some space, or write to another disk, and repeat the command",
    errno.EDQUOT: "Free some space, or write to another disk, and repeat the command",
    errno.EFBIG: "Raise the limit on file size, or write to another disk, and repeat the command",
    errno.EACCES: "Change its permissions, or use another path",
    errno.EROFS: "Write to another folder",
}


@dataclass
class Command(Generic[Settings, Result]):
    settings_class: type[Settings]
    run: Callable[[Settings], Result | None]  # None on a rank or shard that leaves the reporting to another
    describe: Callable[[Result], str]
    ignored_flags: Mapping[str, str] = field(default_factory=dict)  # flag -> why it has no effect here
    has_failed: Callable[[Result], bool] | None = None  # if true, the exit status is 1 after the full report

    def parse(self, argv: Sequence[str], prog: str) -> tuple[Settings, bool]:
        """The settings, and whether `--json` was given."""
        settings, as_json, ignored = parse(self.settings_class, argv, prog, self.ignored_flags)
        for name in ignored:
            warn(f"{name} is ignored: {self.ignored_flags[name]}")
        return settings, as_json

    def main(self, argv: Sequence[object] | None = None, prog: str | None = None) -> None:
        with reporting_errors():
            words = sys.argv[1:] if argv is None else [str(word) for word in argv]
            settings, as_json = self.parse(words, prog or _invocation())
            with redirect_stdout(sys.stderr):  # libraries print, and standard output is for the result alone
                result = self.run(settings)
            if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a transcript's letters
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
            if result:
                print(json.dumps(strict_json(result), ensure_ascii=False) if as_json else self.describe(result))
                if self.has_failed and self.has_failed(result):
                    raise SystemExit(1)


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise SystemExit(141) from None
    except (UserError, OSError) as error:
        report_error(error if isinstance(error, UserError) else explain_os_error(error))
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        say("interrupted")
        raise SystemExit(130) from None


def report_error(error: UserError) -> None:
    """Print the error. Under torchrun, print it once for each host, and after torchrun's own traceback.

    torchrun ends its output with the content of the earliest rank's error file, so the message is written there.
    """
    text, error_file = f"error: {error}", os.environ.get("TORCHELASTIC_ERROR_FILE")
    if error_file:
        with suppress(OSError):
            try:
                (Path(error_file).parents[1] / "zipssl-error").touch(exist_ok=False)
            except FileExistsError:
                time.sleep(5)  # another rank reports it; torchrun ends this one when that rank has exited
                return
            details = {"py_callstack": text, "timestamp": int(time.time()) - 1}
            write_json(Path(error_file), {"message": {"message": text, "extraInfo": details}})
            # torchrun prints no summary for an attempt that it is going to restart.
            if os.environ.get("TORCHELASTIC_RESTART_COUNT") == os.environ.get("TORCHELASTIC_MAX_RESTARTS"):
                return
    say(text)


def explain_os_error(error: OSError) -> UserError:
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    return UserError(cause, _REMEDIES.get(error.errno or 0, "Check the path, and repeat the command"))


def _invocation() -> str:
    words = sys.orig_argv
    return f"python -m {words[words.index('-m') + 1]}" if "-m" in words[:-1] else Path(sys.argv[0]).name
