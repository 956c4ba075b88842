import json
import shutil

import numpy as np
import pytest
import soundfile
from sklearn.metrics import homogeneity_score

from kmeans.command import COMMAND, describe
from manifests.prepare import COMMAND as PREPARE
from tests.kmeans.tones import prepare, read_labels, rewrite_cuts
from tests.support import refusal
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import LabelStore, write_labels
from zipssl.models.zipformer.config import ZipformerConfig


@pytest.mark.parametrize(
    ("flags", "rate_hz"), [([], 50), (["--backend", "sklearn"], 50), (["--features", "mfcc"], 100)]
)
def test_labels_recover_the_phones(kmeans, tones, folder, flags, rate_hz):
    result = kmeans("--alignments", tones / "phones.ctm", *flags)
    labels = read_labels(tones, folder) | read_labels(tones, folder, "dev")
    phones = {cut_id: [] for cut_id in labels}
    for line in (tones / "phones.ctm").read_text().splitlines():
        phones[line.split()[0]] += [line.split()[4]] * (rate_hz // 5)
    pairs = [pair for cut_id in labels for pair in zip(phones[cut_id], labels[cut_id], strict=False)]
    assert result["pnmi"] == pytest.approx(homogeneity_score(*zip(*pairs, strict=True)))
    assert result["pnmi"] > 0.7
    assert (result["rate_hz"], result["aligned_frames"], result["dev"]["cuts"]) == (rate_hz, len(pairs), 4)
    assert f"PNMI {result['pnmi']:.3f}" in describe(result)


def test_the_report_describes_the_stored_labels(kmeans, tones, folder):
    result = kmeans()
    labels = read_labels(tones, folder)
    counts = np.bincount(np.concatenate(list(labels.values())))
    shares = counts / counts.sum()
    assert result["counts"] == counts.tolist()
    assert result["entropy_bits"] == pytest.approx(-(shares * np.log2(shares)).sum())
    assert (result["clusters_used"], result["commonest_share"]) == (12, shares.max())
    assert json.loads((folder / "report.json").read_text()) == result
    corpus = Corpus.of_split(tones / "manifests", "train")
    assert [len(each) for each in labels.values()] == ZipformerConfig().input_spec.frames_of_samples(
        corpus.num_samples
    ).tolist()


def test_the_default_beats_its_target_on_real_speech(shared, kmeans, tmp_path):
    """Fitted on nine minutes of train, and scored on every aligned dev cut."""
    speech = shared / "speech/librispeech"
    clips = sorted((speech / "train").rglob("*.opus"))[::36]
    PREPARE.main([*clips, "--dev", speech / "dev", "--manifest-dir", tmp_path])
    result = kmeans("--manifest-dir", tmp_path, "--num-clusters", 500, "--alignments", speech / "dev-phones.ctm")
    assert result["aligned_cuts"] == 157
    assert result["pnmi"] >= 0.49


def test_steps_alone_equal_one_run_and_inherit_their_flags(kmeans, tones, folder, tmp_path):
    kmeans("--features", "mfcc", "--seed", 3, "--label-dir", tmp_path / "whole")
    assert kmeans("--step", "dump", "--features", "mfcc", "--seed", 3)["sample_frames"] > 5000
    assert kmeans("--step", "fit", "--num-clusters", 12)["features"] == "mfcc"
    assert not (folder / "train").exists()
    kmeans("--step", "label")
    assert read_labels(tones, folder) == read_labels(tones, tmp_path / "whole")
    assert describe(kmeans("--features", "mfcc", "--seed", 3)).startswith("No shard was left")


def test_dev_has_the_codebook_of_train(kmeans, own_tones, folder):
    original = own_tones / "train/train05.wav"  # an exact copy would make `prepare` leave it out of train
    soundfile.write(
        own_tones / "dev/twin.wav", *soundfile.read(original), soundfile.info(original).subtype, format="WAVEX"
    )
    prepare(own_tones)
    kmeans("--manifest-dir", own_tones / "manifests")
    assert read_labels(own_tones, folder, "dev")["twin"] == read_labels(own_tones, folder)["train05"]


def test_an_empty_dev_set_is_passed_over(kmeans, own_tones):
    rewrite_cuts(own_tones, "dev", lambda _: [])
    assert "dev" not in describe(kmeans("--manifest-dir", own_tones / "manifests")).partition("\n")[2]


def test_the_order_of_the_manifest_changes_nothing(kmeans, own_tones, folder, tmp_path, small_shards):
    flags = ["--manifest-dir", own_tones / "manifests", "--max-frames", 600]
    kmeans(*flags)
    before = read_labels(own_tones, folder)
    rewrite_cuts(own_tones, "train", reversed)
    assert kmeans(*flags)["shards_labelled"] == 0
    kmeans(*flags, "--label-dir", tmp_path / "again")
    assert read_labels(own_tones, tmp_path / "again") == before == read_labels(own_tones, folder)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--num-clusters", 9], "with --num-clusters 12, not 9"),
        (["--seed", 1], "with --seed 0, not 1"),
        (["--features", "mfcc"], "from cepstra, not from mfcc"),
        (["--backend", "sklearn"], "with --backend faiss, not sklearn"),
        (["--max-frames", 500], "with --max-frames"),
    ],
)
def test_other_settings_need_overwrite(kmeans, refused, tones, folder, tmp_path, flags, words):
    first = kmeans()
    assert words in refused(*flags)
    assert words in refused("--step", "label", *flags)
    assert kmeans(*flags, "--overwrite")["codebook_hash"] != first["codebook_hash"]
    kmeans(*flags, "--label-dir", tmp_path / "fresh")
    for split in ("train", "dev"):
        assert read_labels(tones, folder, split) == read_labels(tones, tmp_path / "fresh", split)
    assert kmeans(*flags, "--overwrite")["shards_labelled"] == 0


def test_other_cuts_need_overwrite_and_may_keep_the_codebook(kmeans, refused, own_tones, folder):
    own = ["--manifest-dir", own_tones / "manifests"]
    first = kmeans(*own)
    rewrite_cuts(own_tones, "dev", lambda lines: lines[1:])
    assert "dev labels" in refused(*own)
    assert kmeans(*own, "--overwrite")["shards_labelled"] == 1
    rewrite_cuts(own_tones, "train", lambda lines: lines[1:])
    assert "from other train cuts" in refused(*own)
    result = kmeans(*own, "--step", "label", "--overwrite")
    assert (result["codebook_hash"], result["cuts"]) == (first["codebook_hash"], 23)


def test_a_copied_codebook_never_mixes_with_old_labels(kmeans, refused, own_tones, folder, tmp_path):
    kmeans()
    other = kmeans("--seed", 1, "--label-dir", tmp_path / "other")
    shutil.copy(tmp_path / "other/codebook.npz", folder)
    (own_tones / "manifests/cuts_dev.jsonl.gz").unlink()
    flags = ["--step", "label", "--manifest-dir", own_tones / "manifests"]
    assert "another codebook" in refused(*flags)
    assert kmeans(*flags, "--overwrite")["counts"] == other["counts"]
    assert not list(folder.glob("dev/*.labels"))


def test_imported_labels_need_overwrite(kmeans, refused, tones, folder):
    corpus = Corpus.of_split(tones / "manifests", "train")
    zeros = lambda row: np.zeros(corpus.num_samples[row] // 320, dtype=int)  # noqa: E731
    write_labels(folder, "train", corpus, zeros, rate_hz=50, num_classes=1, codebook_hash="theirs")
    assert "without a codebook" in refused()
    assert kmeans("--overwrite")["clusters_used"] == 12


def test_a_failed_overwrite_keeps_the_old_labels(kmeans, refused):
    kmeans()
    assert "frames to fit 5000 clusters" in refused("--num-clusters", 5000, "--overwrite")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--manifest-dir", "nowhere"], "manifests.prepare"),
        (["--num-clusters", 5000], "add audio"),
        (["--max-frames", 5], "raise --max-frames"),
        (["--step", "fit"], "--step dump first"),
        (["--step", "label"], "--step fit first"),
        (["--layer", 2], "Give --teacher"),
        (["--teacher", "a.pt", "--features", "mfcc"], "only one"),
        (["--alignments", "absent.ctm"], "absent.ctm"),
    ],
)
def test_mistakes_give_one_message(refused, flags, words):
    assert words in refused(*flags)


def test_fit_refuses_a_sample_of_other_features(kmeans, refused):
    kmeans("--step", "dump")
    assert "from cepstra, not from mfcc" in refused("--step", "fit", "--features", "mfcc")


def test_a_damaged_sample_is_redone_and_a_damaged_codebook_is_refused(kmeans, refused, folder):
    kmeans("--step", "dump")
    for name, then in (("sample.npz", kmeans), ("codebook.npz", refused)):
        data = bytearray((folder / name).read_bytes())
        data[len(data) // 2] ^= 0xFF
        (folder / name).write_bytes(data)
        outcome = then()
    assert "codebook.npz is damaged" in outcome


def test_a_full_disk_is_found_before_any_work(refused, monkeypatch, folder):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 100_000))
    assert "its disk has 100 kB" in refused()
    assert not (folder / "sample.npz").exists()


def test_unreadable_audio_is_skipped_until_it_is_mended(kmeans, own_tones, folder, small_shards):
    own = ["--manifest-dir", own_tones / "manifests"]
    path = own_tones / "train/train07.wav"
    whole = path.read_bytes()
    path.write_bytes(whole[:5000])
    assert kmeans(*own)["skipped_cuts"] == 1
    assert kmeans.err.count("warning") == 1
    assert "cut train07" in kmeans.err
    assert kmeans(*own)["shards_labelled"] == 0
    path.write_bytes(whole)
    result = kmeans(*own)
    assert (result["shards_labelled"], result["skipped_cuts"]) == (1, 0)


def test_a_quarter_of_the_cuts_may_be_lost_and_no_more(kmeans, own_tones, tmp_path):
    own, paths = ["--manifest-dir", own_tones / "manifests"], sorted(own_tones.glob("train/*.wav"))
    for path in paths[:6]:
        path.unlink()
    assert kmeans(*own)["skipped_cuts"] == len(paths) / 4
    paths[6].unlink()
    words = [*own, "--label-dir", tmp_path / "again", "--num-clusters", 12]
    assert "no labels for 7 of 24 train cuts" in refusal(COMMAND.main, *words)


def test_a_corpus_without_its_audio_is_refused(refused, own_tones):
    shutil.rmtree(own_tones / "train")
    assert "does not exist" in refused("--manifest-dir", own_tones / "manifests")


def test_silence_and_slivers_do_not_crash(kmeans, tmp_path, folder):
    for split, lengths in {"train": [4000, 4800, 16000, 16001], "dev": [8000]}.items():
        (tmp_path / split).mkdir()
        for length in lengths:
            soundfile.write(tmp_path / split / f"{length}.wav", np.zeros(length), 16000)
            (tmp_path / split / f"{length}.txt").write_text("hush")
    prepare(tmp_path)
    rewrite_cuts(
        tmp_path, "train", lambda lines: [x.replace(b"0.25", b"0.0125").replace(b"0.3", b"0.025") for x in lines]
    )
    kmeans("--manifest-dir", tmp_path / "manifests")
    assert "mostly silence" in kmeans.err
    corpus = Corpus.of_split(tmp_path / "manifests", "train")
    assert corpus.num_samples[LabelStore.open(folder, "train", corpus).skipped_rows()].tolist() == [200]
