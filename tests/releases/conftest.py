import json
import lzma
import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/commands.json"))


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.commands, self.flags, self.results = (
            json.loads((folder / f"{name}.json").read_text()) for name in ("commands", "flags", "results")
        )


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of a release's folder, as the working directory."""
    folder = shutil.copytree(request.param, tmp_path / "release")
    for path in folder.rglob("*.xz"):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    monkeypatch.chdir(folder)
    return Release(folder)
