"""Shar, WebDataset and parquet, read in place."""

import gzip
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet, load_manifest

from manifests.readers import parquet
from tests.manifests.corpora import cuts_of, entries, refusal, run_check, run_prepare, write, write_audio
from tests.storage.kit import (
    assert_holds,
    audio_by_id,
    bytes_of,
    train_corpus,
    write_parquet,
    write_shar,
    write_webdataset,
)
from zipssl.data.corpus import Corpus
from zipssl.errors import AudioError
from zipssl.storage import ranges
from zipssl.storage.address import Member, as_member
from zipssl.storage.cache import DiskCache

WRITERS = {
    "shar": write_shar,
    "webdataset": write_webdataset,
    "parquet": write_parquet,
    "snappy parquet": lambda cuts, folder: write_parquet(cuts, folder, compression="snappy", row_group_size=3),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_an_archive_gives_the_cuts_of_the_loose_files_without_a_copy(kind, cuts, tmp_path):
    cuts.to_file(tmp_path / "loose.jsonl")
    loose = train_corpus(tmp_path / "loose", tmp_path / "loose.jsonl")
    corpus = train_corpus(tmp_path / "both/out", WRITERS[kind](cuts, tmp_path / "both/shards"))
    assert_holds(corpus, cuts)
    assert corpus.fingerprint == loose.fingerprint and corpus.speakers.tolist() == loose.speakers.tolist()
    assert corpus.cut(0).language == "de"
    assert as_member(corpus.cut(0).audio).kind == {"parquet": "plain", "snappy parquet": "row"}.get(kind, "tar")
    assert sum(path.stat().st_size for path in (tmp_path / "both/out").rglob("*") if path.is_file()) < 10_000
    assert run_check("--cuts", corpus.cuts_path).result["faults"] == []
    for source, out in ((tmp_path / "loose.jsonl", "a"), (tmp_path / "both/shards", "b")):
        run_prepare(tmp_path / out, source)
    assert cuts_of(tmp_path / "a", ["dev"]).keys() == cuts_of(tmp_path / "b", ["dev"]).keys()
    shutil.move(tmp_path / "both", tmp_path / "moved")
    assert_holds(Corpus.of_split(tmp_path / "moved/out", "train"), cuts)


@pytest.mark.parametrize("form", ["wav", "opus", "mp3", "original"])
def test_shar_of_any_format_gives_lhotses_samples_and_keeps_its_fields(form, cuts, tmp_path):
    shar = write_shar(cuts, tmp_path / "shar", form)
    for number, ids in enumerate(np.split(list(cuts.ids), [3, 6])):
        added = "".join(json.dumps({"cut_id": name, "score": 0.5}) + "\n" for name in ids)
        (shar / f"score.{number:06d}.jsonl.gz").write_bytes(gzip.compress(added.encode()))
    corpus = train_corpus(tmp_path / "out", shar)
    expected = CutSet.from_shar(in_dir=shar).to_eager()
    heard = audio_by_id(corpus)
    for cut, ours in zip(expected, load_manifest(corpus.cuts_path), strict=True):
        np.testing.assert_allclose(heard[cut.id], cut.load_audio()[0], atol=1e-6 * (form == "mp3"), rtol=0)
        np.testing.assert_array_equal(ours.load_audio(), cut.load_audio())
        assert (ours.supervisions, ours.origin, ours.score) == (cut.supervisions, cut.origin, 0.5)


def test_our_cuts_over_a_tar_can_be_changed_in_lhotse_and_come_back(cuts, tmp_path):
    ours = load_manifest(train_corpus(tmp_path / "out", write_shar(cuts, tmp_path / "shar")).cuts_path).to_eager()
    bare = CutSet.from_cuts(cut.copy(custom=None) for cut in ours)
    for number, changed in enumerate([ours.perturb_speed(1.1), bare, bare.perturb_volume(0.5)]):
        changed.to_file(source := tmp_path / f"{number}.jsonl")
        assert_holds(Corpus.open(source), changed.to_eager())
        assert_holds(train_corpus(tmp_path / f"out{number}", source), changed.to_eager())


def test_shards_are_named_singly_by_a_pattern_or_by_split_folders(cuts, tmp_path):
    listed = list(cuts)
    write_webdataset(listed[:5], tmp_path / "c/train")
    write_webdataset(listed[4:7], tmp_path / "c/test")
    write_parquet(CutSet.from_cuts(listed[7:]), tmp_path / "c/validation")
    (tmp_path / "c/validation/train-00000-of-00001.parquet").rename(tmp_path / "c/validation/0000.parquet")
    for sources in ([tmp_path / "c"], sorted(tmp_path.glob("c/*/*"))):
        ledger = run_prepare(tmp_path / "out", *sources).result["ledger"]["audio_files"]
        assert [ledger[split] for split in ("train", "dev", "test")] == [4, 1, 3]
        assert ledger["left_out"] == {"the same audio is in dev or test": 1}
    assert len(train_corpus(tmp_path / "a", tmp_path / "c/train/shard-{000..001}.tar")) == 5
    assert "shard-002.tar does not exist" in refusal(tmp_path / "b", tmp_path / "c/train/shard-{000..002}.tar")
    for name in ("cuts.000001.jsonl.gz", "recording.000001.tar"):
        assert len(train_corpus(tmp_path / "d", write_shar(cuts, tmp_path / name[:3]) / name)) == 3


def test_a_tar_of_a_folder_equals_the_folder_and_is_not_read_beside_it(tmp_path):
    root = tmp_path / "corpus"
    for name, encoding in {"anna/001": "utf-8-sig", "bob/001": "utf-16", f"bob/{'ü' * 70}": "utf-8"}.items():
        write_audio(root / f"{name}.wav", 0.5)
        write(root / f"{name}.txt", f"grüße\r\n{name[:3]}\r\n", encoding)
    write_audio(root / "bob/long.flac", 100, 8000, 2)  # which is read in blocks, and cut into pieces
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for path in sorted(root.rglob("*.*"), key=lambda path: path.suffix):
            archive.add(path, path.relative_to(root))
    loose, in_tar = train_corpus(tmp_path / "a", root), train_corpus(tmp_path / "b", tmp_path / "all.tar")
    np.testing.assert_equal(audio_by_id(in_tar), audio_by_id(loose))
    assert [in_tar.text(row) for row in range(3)] == [loose.text(row) for row in range(3)]
    assert in_tar.speakers[:3].tolist() == loose.speakers[:3].tolist() and len(set(loose.speakers[:3])) == 2
    packed = train_corpus(tmp_path / "c", root, "--pack")
    np.testing.assert_equal(audio_by_id(packed), audio_by_id(loose))
    assert packed.speakers.tolist() == loose.speakers.tolist()
    shutil.move(tmp_path / "all.tar", root)
    assert "give it as a source" in run_prepare(tmp_path / "d", root, "--dev-fraction", 0).messages
    assert entries(tmp_path / "d") == entries(tmp_path / "a")


def tar_of(folder, files):
    """A number stands for audio of that many seconds."""
    with tarfile.open(path := folder.with_suffix(".tar"), "w") as archive:
        folder.mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(content) if isinstance(content, bytes) else write_audio(folder / name, content)
            archive.add(folder / name, name)
    return path


def test_each_field_of_a_sample_goes_to_its_own_audio(tmp_path):
    files = {"a.1.json": b'{"text": "one"}', "a.1.wav": 1, "a.json": b'{"text": "bare"}', "a.wav": 1}
    files |= {"b.audio.wav": 1, "b.transcript.txt": b"named", "b.meta.json": b'{"speaker": "anna"}'}
    files |= {"c.wav": 1, "c.wav.txt": b"beside", "c.emb": np.float32([0.3, -0.7]).tobytes()}
    files |= {"d.mic1.wav": 1, "d.txt": b"shared", "d.mic2.json": b'{"text": "lost"}'}
    corpus = train_corpus(tmp_path / "out", tar_of(tmp_path / "shard", files))
    found = {cut.id: cut for cut in map(corpus.cut, range(len(corpus)))}
    expected = {"a.1": "one", "a": "bare", "b.audio": "named", "c": "beside", "d.mic1": "shared"}
    assert {name: cut.text for name, cut in found.items()} == expected and found["b.audio"].speaker == "anna"
    assert "d.mic2.json" in (tmp_path / "out/left-out.txt").read_text()
    assert "not UTF-8" in refusal(tmp_path / "none", tar_of(tmp_path / "old", {"a.wav": 1, "a.txt": b"gr\xfc\xdfe"}))


def test_a_samples_other_keys_are_kept_whatever_they_resemble(tmp_path):
    about = {"source": "https://example.org/watch?v=1", "channels": 1, "subset": "podcast"}
    train_corpus(tmp_path / "out", tar_of(tmp_path / "shard", {"a.wav": 1, "a.json": json.dumps(about).encode()}))
    assert entries(tmp_path / "out")[0]["custom"].items() >= about.items()


@pytest.mark.parametrize("link", [Path.hardlink_to, Path.symlink_to])
def test_a_link_in_a_tar_is_accounted_for(link, tmp_path):
    link(tmp_path / "b.wav", write_audio(tmp_path / "a.wav"))
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for name in ("a.wav", "b.wav"):
            archive.add(tmp_path / name, name)
    assert len(train_corpus(tmp_path / "out", tmp_path / "all.tar")) == 1
    assert "all.tar/b.wav\ta link" in (tmp_path / "out/left-out.txt").read_text()


def test_tars_that_were_joined_are_all_read(cuts, tmp_path):
    shards = sorted(write_webdataset(cuts, tmp_path / "shards").iterdir())
    (tmp_path / "all.tar").write_bytes(b"".join(path.read_bytes() for path in shards))
    assert_holds(train_corpus(tmp_path / "out", tmp_path / "all.tar"), cuts)


def test_a_layout_without_random_access_is_refused_until_it_is_packed(cuts, tmp_path, monkeypatch):
    groups = write_parquet(cuts, tmp_path / "groups", compression="zstd")
    assert "slow to train on" in run_prepare(tmp_path / "slow", groups).messages
    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 100_000)
    for source in (write_webdataset(cuts, tmp_path / "gzipped", "tar.gz"), groups):
        out = source.with_name(f"{source.name}-out")
        assert "Add --pack" in refusal(out, source)
        train_corpus(out, source, "--pack")
        shutil.rmtree(source)
        assert_holds(Corpus.of_split(out, "train"), cuts)


def test_a_parquet_row_without_audio_costs_only_itself(cuts, tmp_path, monkeypatch):
    import pyarrow.parquet

    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 100_000)
    rows = [{"bytes": bytes_of(cut), "path": f"{cut.id}.flac"} for cut in cuts]
    table = pyarrow.table({"audio": [rows[0], None, *rows[1:]]})
    pyarrow.parquet.write_table(table, source := tmp_path / "a.parquet", compression="none")
    corpus = train_corpus(tmp_path / "out", source, "--max-bad-fraction", 0.2)
    assert [as_member(corpus.cut(row).audio).kind for row in range(len(corpus))] == ["plain"] * len(cuts)
    assert (tmp_path / "out/skipped.txt").read_text().startswith("a-1\t")


def test_packing_again_changes_nothing_and_other_cuts_replace_the_archives(cuts, tmp_path, monkeypatch):
    monkeypatch.setattr("manifests.preparing.packing.SHARD_CUTS", 3)
    cuts.to_file(source := tmp_path / "cuts.jsonl")
    out = tmp_path / "out"
    run_prepare(out, source, "--pack")
    stamps = {path: path.stat().st_mtime_ns for path in out.glob("shar/*/*")}
    assert len(stamps) >= 6 and "changed" not in run_prepare(out, source, "--pack").messages
    assert stamps == {path: path.stat().st_mtime_ns for path in out.glob("shar/*/*")}
    run_prepare(tmp_path / "again", out / "shar")
    assert entries(tmp_path / "again") == entries(out)
    assert_holds(train_corpus(out, out / "shar", "--pack", "--corpus-splits", 0), cuts)
    assert (out / "previous/shar/dev").is_dir()


def test_damage_is_named_and_never_gives_another_cuts_audio(cuts, tmp_path):
    shards = write_webdataset(cuts, tmp_path / "shards")
    corpus, first = train_corpus(tmp_path / "out", shards), shards / "shard-000.tar"
    whole = first.read_bytes()
    with tarfile.open(first) as archive:
        last = archive.getmembers()[-1]
    for content in (whole[:30_000], whole[: last.offset], whole[: last.offset] + b"x" * 2048):
        first.write_bytes(content)
        assert "shard-000.tar is damaged or cut short" in refusal(tmp_path / "other", shards)
    shutil.copy(shards / "shard-001.tar", first)
    with pytest.raises(AudioError, match=r"u0\.flac is not where it was"):
        corpus.load_audio(0)
    first.unlink()
    assert run_check("--cuts", corpus.cuts_path).result["counts"] == {"missing audio": 3}
    shar = write_shar(cuts, tmp_path / "shar")
    (shar / "recording.000001.tar").unlink()
    assert "has no recording file" in refusal(tmp_path / "other", shar)
    table = next(write_parquet(cuts, tmp_path / "table").iterdir())
    table.write_bytes(table.read_bytes()[:-9])
    assert "is damaged or cut short" in refusal(tmp_path / "other", table)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 1100), st.integers(0, 300))), st.integers(1, 64), st.text(min_size=1))
def test_a_range_file_reads_as_its_bytes_do(tmp_path_factory, reads, block_bytes, name):
    content, path = bytes(range(250)) * 5, tmp_path_factory.getbasetemp() / "ranges"
    path.write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranges, "_SEEK_BLOCK_BYTES", block_bytes)
        file = ranges.RangeFile(str(path), 100, 1000)
    for start, count in reads:
        file.seek(start)
        assert file.read(count) == content[100:1100][start : start + count]
    assert as_member(str(member := Member(str(path), "tar", (block_bytes, 7), name))) == member


def test_the_cache_keeps_to_its_size_and_gives_only_what_was_put(tmp_path):
    cache, rng = DiskCache(tmp_path, 50_000), np.random.default_rng(0)
    put = {str(key): rng.bytes(rng.integers(3000)) for key in range(100)}
    for key, data in put.items():
        cache.put(key, data)
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*/*")) <= 50_000
    kept = [key for key in put if cache.get(key) is not None]
    assert len(kept) > 20 and all(cache.get(key) == put[key] for key in kept)
    for path in tmp_path.glob("*/*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    assert not any(map(cache.get, kept))
