"""The index, and audio as the stages read it."""

import numpy as np
import pytest

from tests.manifests.corpora import lhotse_cut, recording, write_audio, write_lines
from zipssl.audio.io import read_audio
from zipssl.data.corpus import Corpus
from zipssl.errors import AudioError, UserError


@pytest.fixture
def cuts(tmp_path):
    lengths = {"anna/a": 1.5, "anna/b": 0.5, "bob/c": 1.0, "bob/d": 1.0}
    for name, seconds in lengths.items():
        write_audio(tmp_path / "corpus" / f"{name}.wav", seconds)
    return [
        lhotse_cut(name[-1], tmp_path / "corpus" / f"{name}.wav", seconds, "yes" * (seconds == 1.5))
        for name, seconds in lengths.items()
    ]


def test_rows_are_sorted_whatever_the_manifests_order(cuts, tmp_path):
    one = Corpus.open(write_lines(tmp_path / "one.jsonl.gz", cuts))
    other = Corpus.open(write_lines(tmp_path / "other.jsonl", cuts[::-1]))
    assert one.fingerprint == other.fingerprint
    assert [one.cut_id(row) for row in range(4)] == [other.cut_id(row) for row in range(4)]
    assert one.num_samples.tolist() == [8000, 16000, 16000, 24000]
    assert one.has_text.tolist() == [False, False, False, True] and one.text(3) == "yes"
    assert one.speakers[0] == one.speakers[3] != one.speakers[1] == one.speakers[2]


def test_a_changed_manifest_or_a_damaged_index_is_indexed_again(cuts, tmp_path):
    path = write_lines(tmp_path / "cuts.jsonl", cuts)
    index_dir = Corpus.open(path).index_dir
    for name in ("id_hashes.bin", "records.bin", "index.json"):
        (index_dir / name).write_bytes(b"x")
        assert Corpus.open(path).cut_id(0) == "b"
    assert len(Corpus.open(write_lines(path, cuts[:2]))) == 2
    with pytest.raises(UserError, match="line 5: the cut id a is a duplicate"):
        Corpus.open(write_lines(path, cuts + cuts[:1]))


def test_moved_audio_is_found_but_a_namesake_is_not_taken_for_lost_audio(cuts, tmp_path, capsys):
    write_lines(tmp_path / "corpus" / "manifests" / "cuts.jsonl", cuts)
    moved = (tmp_path / "corpus").rename(tmp_path / "moved")
    corpus = Corpus.open(moved / "manifests" / "cuts.jsonl")
    assert capsys.readouterr().err.count(f"under {tmp_path}/corpus/ is read from {moved}/") == 1
    assert [len(corpus.load_audio(row)) for row in range(4)] == corpus.num_samples.tolist()
    (moved / "anna" / "b.wav").rename(moved / "bob" / "b.wav")
    with pytest.raises(AudioError, match="does not exist"):
        corpus.load_audio(0)
    write_audio(moved / "anna" / "a.wav", 1.0)
    with pytest.raises(AudioError, match="cut short"):
        corpus.load_audio(3)


def test_audio_is_relocated_only_on_opening_and_only_to_a_file_of_the_declared_length(cuts, tmp_path, capsys):
    path = write_lines(tmp_path / "cuts.jsonl", cuts)
    opened_before = Corpus.open(path)
    (tmp_path / "corpus" / "bob").rename(tmp_path / "bob")
    with pytest.raises(AudioError, match="does not exist"):
        opened_before.load_audio(1)
    assert all(Corpus.open(path).load_audio(row).any() for row in range(4))
    for name in "cd":
        write_audio(tmp_path / "bob" / f"{name}.wav", 3.0)
    with pytest.raises(AudioError, match="does not exist"):
        Corpus.open(path).load_audio(1)
    assert "its length differs" in capsys.readouterr().err


def test_cuts_from_windows_open_without_being_prepared(cuts, tmp_path):
    listed = [lhotse_cut("c", "D:\\Corpus\\Bob\\C.WAV"), lhotse_cut("d", "bob\\d.wav")]
    corpus = Corpus.open(write_lines(tmp_path / "corpus" / "cuts.jsonl", listed))
    assert {corpus.audio_path(row) for row in range(2)} == set((tmp_path / "corpus" / "bob").iterdir())


@pytest.mark.parametrize(
    ("name", "rate", "options", "tolerance"),
    [
        ("a.wav", 8000, {}, 0.002),
        ("a.flac", 44100, {}, 0.002),
        ("a.sph", 16000, {"format": "NIST"}, 0.002),
        ("a.mp3", 48000, {}, 0.05),
        ("a.ogg", 22050, {}, 0.05),
        ("a.opus", 48000, {"format": "OGG", "subtype": "OPUS"}, 0.05),
    ],
)
def test_a_cut_holds_the_audio_of_its_own_time(name, rate, options, tolerance, tmp_path):
    def chirp(seconds):
        return 0.4 * np.sin(2 * np.pi * (100 + 100 * seconds) * seconds)

    left = chirp(np.arange(3 * rate) / rate)
    audio = write_audio(tmp_path / name, rate=rate, samples=np.stack([left, left / 2], axis=1), **options)
    stereo = recording(audio, 3, rate) | {"sources": [{"type": "file", "channels": [0, 1], "source": name}]}
    right = lhotse_cut("right", audio, 0.5, start=1.74, channel=1, recording=stereo)
    corpus = Corpus.open(write_lines(tmp_path / "cuts.jsonl", [right]))
    expected, inner = chirp(1.74 + np.arange(8000) / 16000), slice(200, -200)
    np.testing.assert_allclose(corpus.load_audio(0)[inner], expected[inner] / 2, atol=tolerance)
    np.testing.assert_allclose(read_audio(audio, 1.74, 0.5)[inner], expected[inner] * 0.75, atol=tolerance)
