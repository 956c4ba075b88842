"""Running commands as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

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
