"""Finding a stage's command, and running it in a process of its own, which gives back all its memory and threads."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zipssl.cli import find_command
from zipssl.errors import UserError
from zipssl.messages import say
from zipssl.processes import on_stop_signals
from zipssl.train.command import TrainCommand
from zipssl.train.settings import StageSettings

# A stage must not outlive a `kill -9` of its caller, nor import a user's finetune.py from the working directory.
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


def run_stage(command: str, words: Sequence[object]) -> dict[str, Any]:
    """The command's `--json` result. A stage that fails or is stopped has said why, and ends this process too."""
    argv = [command, *map(str, words)]
    say(f"\n== zipssl {shlex.join(argv)}")
    stopped = threading.Event()
    entry = [sys.executable, "-P", "-c", _ENTRY, str(os.getpid())]
    with subprocess.Popen([*entry, *argv, "--json"], stdout=subprocess.PIPE, text=True) as child:

        def stop() -> None:
            stopped.set()
            child.send_signal(signal.SIGTERM)

        with on_stop_signals(stop):
            output = child.communicate()[0]
    if child.returncode > 0 and not stopped.is_set():
        raise SystemExit(child.returncode)
    if child.returncode < 0 and not stopped.is_set():
        raise UserError(f"`zipssl {command}` was killed by signal {-child.returncode}", "Repeat the command to go on")
    if stopped.is_set() or not (result := json.loads(output)).get("finished", True):
        say(f"stopped in `zipssl {command}`; repeat the command to go on")
        raise SystemExit(0)
    return dict(result)
