"""What every command shares: flags in, one result out, and a user's mistake as one message with status 2."""

import errno
import io
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Generic, TypeVar

from zipssl.config import flatten, parse
from zipssl.errors import UserError
from zipssl.files import strict_json, write_json
from zipssl.messages import say, warn
from zipssl.storage.settings import StorageSettings, using_storage
from zipssl.urls import without_secrets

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
    # Lines to print as they come, in place of `run` and `describe`, for the settings that have any. Not with --json.
    live: Callable[[Settings], Iterator[str] | None] | None = None

    def parse(self, argv: Sequence[str], prog: str) -> tuple[Settings, bool]:
        """The settings, and whether `--json` was given."""
        settings, _, as_json = parse_with_storage(self.settings_class, argv, prog, self.ignored_flags)
        return settings, as_json

    def main(self, argv: Sequence[object] | None = None, prog: str | None = None) -> None:
        with reporting_errors():
            words = sys.argv[1:] if argv is None else [str(word) for word in argv]
            prog = prog or _invocation()
            settings, storage, as_json = parse_with_storage(self.settings_class, words, prog, self.ignored_flags)
            # Libraries print, and standard output is for the result alone.
            with using_storage(storage), redirect_stdout(sys.stderr):
                lines = self.live(settings) if self.live and not as_json else None
                result = None if lines else self.run(settings)
            if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a transcript's letters
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
            with using_storage(storage):
                for line in lines or ():
                    print(line, flush=True)
                if result:
                    print(json.dumps(strict_json(result), ensure_ascii=False) if as_json else self.describe(result))
            if result and self.has_failed and self.has_failed(result):
                raise SystemExit(1)


def parse_with_storage(
    cls: type[Settings],
    argv: Sequence[str],
    prog: str,
    ignored_flags: Mapping[str, str],
    base: Mapping[str, object] = {},
) -> tuple[Settings, StorageSettings, bool]:
    """A command's own settings, the storage flags that all commands take, and whether `--json` was given."""
    both: type = make_dataclass("Flags", [("own", cls), ("storage", StorageSettings)])
    both.__doc__ = cls.__doc__
    flags: object
    flags, as_json, ignored = parse(both, argv, prog, ignored_flags, base)
    for name in ignored:
        warn(f"{name} is ignored: {ignored_flags[name]}")
    own, storage = vars(flags).values()
    lists = [value for value in flatten(own).values() if isinstance(value, tuple)]
    return own, storage.naming(str(word) for words in lists for word in words), as_json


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
    text, error_file = without_secrets(f"error: {error}"), os.environ.get("TORCHELASTIC_ERROR_FILE")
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
