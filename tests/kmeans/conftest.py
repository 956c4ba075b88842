import json
import shutil

import pytest

from kmeans.command import COMMAND
from tests.kmeans.tones import prepare, write_tones


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """Audio in train/ and dev/, phones.ctm, and prepared manifests/. Tests only read it."""
    root = tmp_path_factory.mktemp("tones")
    lines = write_tones(root / "train", 24, seed=0) + write_tones(root / "dev", 4, seed=1)
    (root / "phones.ctm").write_text("".join(lines))
    prepare(root)
    return root


@pytest.fixture
def own_tones(tones, tmp_path):
    """A copy that a test may change."""
    for split in ("train", "dev"):
        shutil.copytree(tones / split, tmp_path / "own" / split)
    prepare(tmp_path / "own")
    return tmp_path / "own"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("manifests.labels.layout.SHARD_DURATION_S", 10)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "labels"


@pytest.fixture
def kmeans(tones, folder, capsys):
    """Run the command in this process. Later flags win, and standard error is left in `.err`."""

    def run(*flags):
        capsys.readouterr()
        clusters = [] if "--step" in flags else ["--num-clusters", 12]
        COMMAND.main(["--manifest-dir", tones / "manifests", "--label-dir", folder, *clusters, *flags, "--json"])
        out, run.err = capsys.readouterr()
        return json.loads(out)

    return run


@pytest.fixture
def refused(kmeans, folder, capsys):
    """The message of a command that has to fail, and to leave the codebook and the labels as they were."""

    def stored():
        files = [path for path in folder.rglob("[!.]*") if path.is_file() and path.name != "sample.npz"]
        return {path: path.read_bytes() for path in files}

    def run(*flags):
        before = stored()
        with pytest.raises(SystemExit) as stop:
            kmeans(*flags)
        (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error:")]
        assert stop.value.code == 2
        assert stored() == before
        return message

    return run
