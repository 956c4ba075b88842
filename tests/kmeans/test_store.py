import shutil

import numpy as np
import pytest

from tests.kmeans.tones import read_labels, rewrite_cuts
from zipssl.data.corpus import Corpus
from zipssl.data.labels.header import LabelHeader
from zipssl.data.labels.store import LabelStore, write_labels
from zipssl.errors import AudioError, UserError

pytestmark = pytest.mark.usefixtures("small_shards")


def planted(corpus, row, rate_hz=50):
    return (np.arange(corpus.num_samples[row] * rate_hz // 16000) + int(corpus.id_hashes[row]) % 97) % 300


def plant(root, folder, split="train", rate_hz=50, codebook_hash="one", labels_of=planted):
    corpus = Corpus.of_split(root / "manifests", split)
    identity = {"rate_hz": rate_hz, "num_classes": 300, "codebook_hash": codebook_hash}
    write_labels(folder, split, corpus, lambda row: labels_of(corpus, row, rate_hz), **identity)
    return corpus


def test_labels_come_back_as_they_were_stored(tones, folder):
    corpus = plant(tones, folder)
    store = LabelStore.open(folder, "train", corpus)
    expected = [planted(corpus, row) for row in range(len(corpus))]
    assert [store.get(row).tolist() for row in range(len(corpus))] == [each.tolist() for each in expected]
    assert store.counts.tolist() == np.bincount(np.concatenate(expected), minlength=300).tolist()


def test_a_subset_finds_its_labels_by_id(own_tones, folder):
    def all_but_one(corpus, row, rate_hz):
        if corpus.cut_id(row) == "train04":
            raise AudioError("unreadable", "")
        return planted(corpus, row)

    plant(own_tones, folder, labels_of=all_but_one)
    rewrite_cuts(own_tones, "train", lambda lines: [line for line in lines if b"train0" in line])
    subset = Corpus.of_split(own_tones / "manifests", "train")
    store = LabelStore.open(folder, "train", subset)
    (skipped,) = store.skipped_rows()
    with pytest.raises(AudioError, match="cut train04 has no labels"):
        store.get(skipped)
    assert all((store.get(row) == planted(subset, row)).all() for row in range(10) if row != skipped)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [(b'"train03"', b'"stranger"', "no labels for cut stranger"), (b"2.0", b"1.0", r"cut train\d+ has 100 labels")],
)
def test_cuts_that_were_not_labelled_are_named(own_tones, folder, old, new, words):
    plant(own_tones, folder)
    rewrite_cuts(own_tones, "train", lambda lines: [line.replace(old, new) for line in lines])
    with pytest.raises(UserError, match=words):
        read_labels(own_tones, folder)


def test_no_labels_say_what_to_run(tones, folder):
    with pytest.raises(UserError, match=r"python -m ssl\.kmeans"):
        read_labels(tones, folder)


@pytest.mark.parametrize(("other", "words"), [({"codebook_hash": "two"}, "codebook"), ({"rate_hz": 100}, "rate")])
def test_foreign_labels_are_refused_naming_a_cut(tones, folder, tmp_path, other, words):
    corpus = plant(tones, folder)
    plant(tones, tmp_path / "other", **other)
    shutil.copy(tmp_path / "other/train/shard-0002.labels", folder / "train")
    with pytest.raises(UserError, match=f"cut {corpus.cut_id(2)} .* another {words}"):
        read_labels(tones, folder)
    plant(tones, tmp_path / "other", "dev")
    with pytest.raises(UserError, match=f"cut {corpus.cut_id(0)} .* another {words}"):
        read_labels(tones, tmp_path / "other")


@pytest.mark.parametrize(("keep_bytes", "words"), [(None, "is missing"), (0, "damaged"), (-1, "damaged")])
def test_a_missing_or_damaged_shard_is_refused_naming_a_cut(tones, folder, keep_bytes, words):
    corpus = plant(tones, folder)
    path = folder / "train/shard-0003.labels"
    path.unlink() if keep_bytes is None else path.write_bytes(path.read_bytes()[:keep_bytes])
    with pytest.raises(UserError, match=f"cut {corpus.cut_id(3)} .*{words}"):
        read_labels(tones, folder)


def test_a_stored_label_out_of_range_is_refused_on_opening(tones, folder):
    corpus = plant(tones, folder)
    with open(folder / "train/shard-0001.labels", "r+b") as file:
        file.seek(2 * len(planted(corpus, 1)))
        file.write((300).to_bytes(2, "little"))
    second_of_shard = corpus.cut_id(1 + LabelHeader.read(folder / "train").num_shards)
    with pytest.raises(UserError, match=f"cut {second_of_shard} has label 300"):
        LabelStore.open(folder, "train", corpus)


@pytest.mark.parametrize(("spoil", "words"), [(lambda x: x - 300, "label -"), (lambda x: x[::2], "another rate")])
def test_faulty_labels_leave_the_old_ones(tones, folder, spoil, words):
    plant(tones, folder)
    before = read_labels(tones, folder)
    with pytest.raises(UserError, match=words):
        plant(tones, folder, labels_of=lambda corpus, row, _: (spoil if row == 23 else np.copy)(planted(corpus, row)))
    assert read_labels(tones, folder) == before


def test_importing_never_replaces_the_labels_of_a_codebook(kmeans, tones, folder):
    kmeans()
    before = read_labels(tones, folder)
    with pytest.raises(UserError, match="were not stored"):
        plant(tones, folder)
    assert read_labels(tones, folder) == before
