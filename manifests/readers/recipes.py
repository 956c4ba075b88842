"""Read a corpus through one of lhotse's recipes, which writes lhotse manifests."""

import difflib
import os
import shlex
import tempfile
from pathlib import Path

from manifests.ledger import Item, Reason
from manifests.readers.context import Origin, ReadContext
from manifests.readers.folders import CorpusTree, Proposals
from zipssl.errors import UserError


def read_by_recipe(name: str, path: Path, context: ReadContext) -> Proposals:
    for audio in CorpusTree(path, context, reads_text=False).audio_files() if path.is_dir() else ():
        context.ledger.record(Item.AUDIO, Path(*audio), Reason.UNLISTED)
    with tempfile.TemporaryDirectory(dir=context.scratch) as output:
        _run_recipe(name, path, Path(output))
        for origin, cut in CorpusTree(Path(output), context).read():
            if cut.audio.startswith(os.path.abspath(output)):
                remedy = "Run `lhotse prepare` yourself, and give the folder that it writes, without --recipe."
                raise UserError(f"lhotse's {name} recipe writes audio files of its own.", remedy)
            yield Origin(Path(origin.path.name), f"lhotse's {name} recipe"), cut


def _run_recipe(recipe: str, corpus_dir: Path, output_dir: Path) -> None:
    """`recipe` is a name, and any options that `lhotse prepare NAME` takes."""
    from lhotse.bin.modes import prepare

    name, _, options = recipe.strip().partition(" ")
    if (command := prepare.commands.get(name.lower().replace("_", "-"))) is None:
        nearest = difflib.get_close_matches(name.lower(), prepare.commands, n=3)
        remedy = f"Did you mean {' or '.join(nearest)}?" if nearest else "`lhotse prepare --help` lists them."
        raise UserError(f"lhotse has no recipe named {name}.", remedy)
    remedy = f"Give the unpacked corpus's folder, and what `lhotse prepare {command.name} --help` asks."
    try:
        words = [os.path.abspath(corpus_dir), *shlex.split(options), str(output_dir)]
        command.main(words, f"lhotse prepare {command.name}", standalone_mode=False)
    except Exception as error:  # Recipes report a wrong layout with assertions, or with whatever breaks first.
        cause = f"lhotse's {name} recipe cannot read {corpus_dir} ({type(error).__name__}: {error})."
        raise UserError(cause, remedy) from error
    if not any(output_dir.rglob("*.json*")):
        raise UserError(f"lhotse's {name} recipe found nothing in {corpus_dir}.", remedy)
