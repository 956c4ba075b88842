"""Finding a stage's command, and running it in a subprocess, so that its memory and threads are freed after it."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any  # noqa: TID251

from zipssl.cli import find_command
from zipssl.errors import UserError
from zipssl.messages import say
from zipssl.processes import describe_exit, on_stop_signals
from zipssl.train.command import TrainCommand
from zipssl.train.settings import StageSettings

StageResult = dict[str, Any]  # what a subprocess printed for `--json`; its keys depend on the command
# The stage exits if its caller is killed. It runs under `python -P`, so a user's finetune.py cannot shadow ours.
_ENTRY = f"""
import sys
sys.path.append({str(Path(__file__).resolve().parents[2])!r})
from zipssl.processes import exit_with_parent
from zipssl.cli import main
exit_with_parent(int(sys.argv[1]))
main(sys.argv[2:])
"""


def find_training_command(name: str) -> TrainCommand[StageSettings]:
    command = find_command(name)
    assert isinstance(command, TrainCommand)
    return command


def run_stage(command: str, words: Sequence[object]) -> StageResult:
    """If the stage fails or is stopped, it prints the reason itself, and this process exits too."""
    argv = [command, *map(str, words)]
    say(f"\n== zipssl {shlex.join(argv)}")
    stopped = threading.Event()
    entry = [sys.executable, "-P", "-c", _ENTRY, str(os.getpid())]
    with subprocess.Popen([*entry, *argv, "--json"], stdout=subprocess.PIPE) as child:

        def stop() -> None:
            stopped.set()
            child.send_signal(signal.SIGTERM)

        with on_stop_signals(stop):
            output = child.communicate()[0]
    if child.returncode > 0 and not stopped.is_set():
        raise SystemExit(child.returncode)
    if child.returncode < 0 and not stopped.is_set():
        raise UserError(f"`zipssl {command}` {describe_exit(child.returncode)}", "Repeat the command to go on")
    if stopped.is_set() or not (result := json.loads(output)).get("finished", True):
        say(f"stopped in `zipssl {command}`; repeat the command to go on")
        raise SystemExit(0)
    return dict(result)
