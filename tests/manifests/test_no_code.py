"""No manifest runs code, and none can exhaust the reader."""

import gzip
import pickle

import pytest

from tests.manifests.corpora import (
    lhotse_cut,
    prepared,
    recording,
    refusal,
    run_check,
    write,
    write_audio,
    write_lines,
)
from zipssl.data.corpus import Corpus
from zipssl.data.json_files import MAX_NESTING
from zipssl.data.text_files import MAX_LINE_CHARS
from zipssl.errors import UserError


@pytest.fixture
def command(tmp_path):
    """Prints audio, and counts its runs in the file `ran`."""
    return f"echo x >> {tmp_path}/ran; cat {write_audio(tmp_path / 'a.wav', 2.0)}; true"


@pytest.mark.parametrize("form", ["command", "pipe url", "mixed"])
def test_lhotse_commands_are_refused_everywhere(form, command, tmp_path):
    audio = recording(f"pipe:{command}", kind="url") if form == "pipe url" else recording(command, kind="command")
    cut = lhotse_cut("a", "a.wav", recording=audio)
    if form == "mixed":
        cut = {"id": "m", "tracks": [{"cut": cut, "offset": 0}], "type": "MixedCut"}
    source = write_lines(tmp_path / "cuts.jsonl", [cut])
    assert "--allow-commands" in refusal(tmp_path / "out", source)
    with pytest.raises(UserError, match="--allow-commands"):
        Corpus.open(source)
    assert run_check("--cuts", source).result["counts"]["command"] == 1
    assert not (tmp_path / "ran").exists()


def test_a_kaldi_pipe_runs_only_when_allowed_and_then_once(command, tmp_path):
    write(tmp_path / "k" / "wav.scp", f"tape {command} |\n")
    write(tmp_path / "k" / "segments", "u1 tape 0 0.5\nu2 tape 0.5 -1\n")
    assert "wav.scp, line 1" in refusal(tmp_path / "out", tmp_path / "k")
    assert not (tmp_path / "ran").exists()
    for _ in range(2):
        cuts = prepared(tmp_path / "out", tmp_path / "k", "--allow-commands")
        assert (cuts["u1"].duration, cuts["u2"].duration) == (0.5, 1.5)
    assert Corpus.of_split(tmp_path / "out", "train").load_audio(0).any()
    assert (tmp_path / "ran").read_text() == "x\n"
    write(tmp_path / "k" / "wav.scp", "tape false |\n")
    assert "`false` gave no audio" in refusal(tmp_path / "out", tmp_path / "k", "--allow-commands")


def test_other_ways_to_name_a_command_only_name_a_missing_file(command, tmp_path):
    sources = [
        write_lines(tmp_path / "cuts.jsonl", [lhotse_cut("a", f"pipe:{command}")]),
        write_lines(tmp_path / "nemo.jsonl", [{"audio_filepath": f"$({command}).sph"}]),
        f"pipe:{command}",
    ]
    for source in sources:
        assert "does not exist" in refusal(tmp_path / "out", source)
    assert not (tmp_path / "ran").exists()


def test_nothing_is_unpickled_or_constructed(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "cuts.pkl").write_bytes(pickle.dumps([Marker()]))
    assert "pickle" in refusal(tmp_path / "out", tmp_path / "cuts.pkl")
    tagged = f"- id: !!python/object/apply:open ['{tmp_path}/ran', w]\n  supervisions: []\n"
    assert "YAML is malformed" in refusal(tmp_path / "out", write(tmp_path / "cuts.yml", tagged))
    memory = write_lines(tmp_path / "m.jsonl", [lhotse_cut("a", "a", recording=recording("gASV", kind="memory"))])
    assert "only files are read" in refusal(tmp_path / "out", memory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 100_000])
@pytest.mark.parametrize("form", ['{"audio_filepath": "a.wav", "x": %s}', '[{"id": "a", "supervisions": %s}]'])
def test_deep_nesting_is_refused(form, depth, tmp_path):
    source = write(tmp_path / "deep.json", form % ("[" * depth + "]" * depth))
    assert f"line 1: the entry is nested deeper than the limit of {MAX_NESTING}" in refusal(tmp_path / "out", source)


def test_an_endless_line_is_refused(tmp_path):
    start = gzip.compress(b"path,text\na.wav,")
    (tmp_path / "list.csv.gz").write_bytes(start + gzip.compress(b"a" * (MAX_LINE_CHARS // 8), 1) * 200)
    assert "line 2: this line or entry is longer than the limit" in refusal(tmp_path / "out", tmp_path / "list.csv.gz")
