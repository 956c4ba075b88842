import shutil

import pytest

from kmeans.command import COMMAND
from tests.kmeans.tones import prepare, write_tones
from tests.support import refusal, succeeding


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
    monkeypatch.setattr("zipssl.data.labels.header.SHARD_DURATION_S", 10)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "labels"


@pytest.fixture
def own_flags(tones, folder):
    """Later flags win."""

    def words(flags):
        clusters = [] if "--step" in flags else ["--num-clusters", 12]
        return ["--manifest-dir", tones / "manifests", "--label-dir", folder, *clusters, *flags, "--json"]

    return words


@pytest.fixture
def kmeans(own_flags):
    """The command's result. Standard error is left in `.err`."""

    def run(*flags):
        outcome = succeeding(COMMAND.main, *own_flags(flags))
        run.err = outcome.messages
        return outcome.result

    return run


@pytest.fixture
def refused(own_flags, folder):
    """The message of a command that has to fail, and to leave the codebook and the labels as they were."""

    def stored():
        files = [path for path in folder.rglob("[!.]*") if path.is_file() and path.name != "sample.npz"]
        return {path: path.read_bytes() for path in files}

    def run(*flags):
        before = stored()
        messages = refusal(COMMAND.main, *own_flags(flags))
        assert stored() == before
        return next(line for line in messages.splitlines() if line.startswith("error:"))

    return run
