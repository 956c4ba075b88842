"""Running commands as a user does."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[1]


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in extra.items()}}


def run_module(module, *args, cwd=None, check=True, env=None, timeout_s=300):
    command = [sys.executable, "-m", module, *map(str, args)]
    done = subprocess.run(
        command, cwd=cwd, env=environment(**(env or {})), capture_output=True, text=True, timeout=timeout_s
    )
    assert not check or done.returncode == 0, f"{command} ended with {done.returncode}:\n{done.stderr}"
    return done


def run_json(module, *args, **options):
    return json.loads(run_module(module, *args, "--json", **options).stdout)


class Outcome(NamedTuple):
    status: int
    output: str
    messages: str

    @property
    def result(self):
        return json.loads(self.output or "null", parse_constant=pytest.fail)


def call(main, *words):
    """A command in this process, which is far quicker."""
    status = 0
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as messages:
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, output.getvalue(), messages.getvalue())


def succeeding(main, *words):
    outcome = call(main, *words)
    sys.stderr.write(outcome.messages)
    assert outcome.status == 0
    return outcome


def refusal(main, *words):
    outcome = call(main, *words)
    assert (outcome.status, outcome.output, outcome.messages.count("error: ")) == (2, "", 1), outcome.messages
    return outcome.messages
