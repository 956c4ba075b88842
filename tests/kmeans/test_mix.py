"""One codebook for several corpora."""

import numpy as np
import pytest
import soundfile

from kmeans.command import COMMAND
from tests.kmeans.tones import prepare, read_labels, write_tones
from tests.support import refusal, succeeding


def corpus(root, name, count, seed):
    write_tones(root / name / "train", count, seed)
    write_tones(root / name / "dev", 1, seed + 100)
    prepare(root / name)
    return ["--corpus", f"{name}={root / name / 'manifests'}"]


def kmeans(*words):
    return succeeding(COMMAND.main, "--num-clusters", 8, "--num-workers", 0, *words, "--json").result


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.labels")}


@pytest.mark.parametrize("overwrite", [0, 1])
def test_adding_a_corpus_relabels_no_other(tmp_path, overwrite):
    a, b, c = (corpus(tmp_path, name, 4, seed) for seed, name in enumerate("abc"))
    first, before = kmeans(*a, *b), stamps(tmp_path)
    second = kmeans(*c, *a, *b, "--overwrite", overwrite)
    assert {name: each["shards_labelled"] for name, each in second["corpora"].items()} == {"c": 2, "a": 0, "b": 0}
    assert second["codebook_hash"] == first["codebook_hash"] and before.items() < stamps(tmp_path).items()
    assert kmeans(*b)["shards_labelled"] == 0
    assert "--num-clusters 8, not 9" in refusal(COMMAND.main, *a, *b, *c, "--num-clusters", 9)


def test_a_second_codebook_is_replaced_only_when_asked(tmp_path):
    a, b = (corpus(tmp_path, name, 4, seed) for seed, name in enumerate("ab"))
    own = [kmeans(*each)["codebook_hash"] for each in (a, b)]
    before = stamps(tmp_path)
    assert "a mix needs one" in refusal(COMMAND.main, "--num-clusters", 8, *a, *b) and stamps(tmp_path) == before
    result = kmeans(*a, *b, "--overwrite")
    assert result["codebook_hash"] == own[0] != own[1] and result["corpora"]["b"]["shards_labelled"] == 2


def test_a_label_dir_holds_each_corpus_with_the_labels_that_it_would_get_alone(tmp_path):
    _, b = (corpus(tmp_path, name, 4, seed) for seed, name in enumerate("ab"))
    kmeans("--manifest-dir", tmp_path / "a/manifests", *b, "--label-dir", tmp_path / "labels")
    (tmp_path / "alone").mkdir()
    (tmp_path / "alone/codebook.npz").write_bytes((tmp_path / "labels/codebook.npz").read_bytes())
    kmeans("--manifest-dir", tmp_path / "b/manifests", "--label-dir", tmp_path / "alone", "--step", "label")
    assert read_labels(tmp_path / "b", tmp_path / "labels/corpora/b") == read_labels(tmp_path / "b", tmp_path / "alone")
    assert len(read_labels(tmp_path / "a", tmp_path / "labels")) == 4


def test_the_sample_follows_the_weights_even_past_a_corpus_size(tmp_path):
    """The small corpus is digital silence, whose frames are all alike."""
    large, small = corpus(tmp_path, "large", 12, 0), corpus(tmp_path, "small", 1, 1)
    for path in (tmp_path / "small/train").glob("*.wav"):
        soundfile.write(path, np.zeros(soundfile.info(path).frames), 16000)
    weights = ["--corpus-weight", "large=1", "--corpus-weight", "small=3"]
    kmeans(*large, *small, *weights, "--step", "dump", "--max-frames", 1000)
    frames = np.load(tmp_path / "large/manifests/labels/sample.npz")["frames"]
    assert (len(frames), np.isclose(frames, frames[-1], atol=1e-3).all(axis=1).sum()) == (1000, 750)
