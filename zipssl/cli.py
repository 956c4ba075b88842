"""The `zipssl` console script: one name for every command."""

import difflib
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from zipcore.cli import reporting_errors
from zipcore.errors import UserError

# Each module has a COMMAND, and is imported only when it is asked for.
COMMANDS = {
    "demo": ("zipssl.demo", "train a recogniser on the bundled synthetic speech"),
    "run": ("zipssl.run", "every stage in turn, from a corpus to a recogniser and a report"),
    "prepare": ("manifests.prepare", "turn a corpus into checked cuts"),
    "check": ("manifests.check", "list every fault in the cuts"),
    "kmeans": ("kmeans.command", "make the labels"),
    "pretrain": ("pretraining.train", "pretrain the encoder"),
    "finetune": ("finetune.train", "train a recogniser"),
    "decode": ("finetune.decode", "score a recogniser"),
    "transcribe": ("finetune.transcribe", "turn audio files into text"),
    "export": ("finetune.export", "write ONNX files for sherpa-onnx"),
    "plan": ("zipssl.plan", "show what a training command would do"),
    "diagnose": ("zipssl.diagnose.command", "find what is wrong with a checkpoint"),
    "selftest": ("zipssl.selftest.command", "check that this machine or cluster trains rightly, and how fast"),
    "report": ("zipssl.report.command", "draw runs on one HTML page"),
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help"):
        rows = "\n".join(f"  {command:<11} {summary}" for command, (_, summary) in COMMANDS.items())
        print(f"usage: zipssl COMMAND [flags]\n\n{rows}\n\n`zipssl COMMAND --help` lists the flags.")
    elif name == "--version":
        print(f"zipssl {importlib.metadata.version('zipssl')}")
    else:
        with reporting_errors():
            if name not in COMMANDS:
                nearest = difflib.get_close_matches(name, COMMANDS, n=1)
                remedy = f"Did you mean `zipssl {nearest[0]}`?" if nearest else "See `zipssl --help`"
                raise UserError(f"unknown command {name!r}", remedy)
        importlib.import_module(COMMANDS[name][0]).COMMAND.main(rest, f"zipssl {name}")
