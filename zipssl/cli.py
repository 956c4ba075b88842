"""The `zipssl` console script. Commands are entry points, so the library never imports a stage."""

import difflib
import importlib.metadata
import pkgutil
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any  # noqa: TID251

from zipssl.command import Command, reporting_errors
from zipssl.config import CONFIGS_DIR
from zipssl.errors import UserError

_GROUP = "zipssl.commands"
_ROOT = Path(__file__).resolve().parents[1]  # site-packages, or the checkout
COMMANDS = {
    "demo": "train a recogniser on the bundled synthetic speech",
    "run": "every stage in turn, from a corpus to a recogniser and a report",
    "prepare": "turn a corpus into checked cuts",
    "check": "list every fault in the cuts",
    "kmeans": "make the labels",
    "pretrain": "pretrain the encoder",
    "finetune": "train a recogniser",
    "pseudolabel": "transcribe untranscribed cuts with a model, to train on",
    "lm": "build an n-gram language model from text",
    "decode": "score a recogniser",
    "transcribe": "turn audio files into text",
    "export": "write ONNX files for sherpa-onnx",
    "plan": "show what a training command would do",
    "diagnose": "find what is wrong with a checkpoint",
    "selftest": "check that this machine or cluster trains correctly, and how fast",
    "report": "draw runs on one HTML page",
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help"):
        rows = "\n".join(f"  {command:<12} {summary}" for command, summary in COMMANDS.items())
        print(f"usage: zipssl COMMAND [flags]\n\n{rows}\n\n`zipssl COMMAND --help` lists the flags.")
        print(f"The recipes for --config, and a SLURM script, are in {CONFIGS_DIR}")
    elif name == "--version":
        print(f"zipssl {importlib.metadata.version('zipssl')}")
    else:
        with reporting_errors():
            command = find_command(name)
        command.main(rest, f"zipssl {name}")


def find_command(name: str) -> Command[Any, Any]:
    """Import the command. Its types are unknown, as those of any entry point are."""
    targets = _entry_points()
    if name not in targets:
        nearest = difflib.get_close_matches(name, targets, n=1)
        remedy = f"Did you mean `zipssl {nearest[0]}`?" if nearest else "See `zipssl --help`"
        raise UserError(f"unknown command {name!r}", remedy)
    command: Command[Any, Any] = pkgutil.resolve_name(targets[name])
    return command


def drop_working_directory() -> None:
    """`python -m` puts it first on the path, where a user's `finetune.py` or `kmeans.py` would shadow a stage."""
    if Path(sys.path[0]).resolve() == Path.cwd() != _ROOT:
        del sys.path[0]


def _entry_points() -> dict[str, str]:
    """A checkout's own list comes first: it may not be installed, or may have changed since it was."""
    if (_ROOT / "pyproject.toml").is_file():
        project = tomllib.loads((_ROOT / "pyproject.toml").read_text("utf-8")).get("project", {})
        if project.get("name") == "zipssl":
            return dict(project["entry-points"][_GROUP])
    return {entry.name: entry.value for entry in importlib.metadata.entry_points(group=_GROUP)}
