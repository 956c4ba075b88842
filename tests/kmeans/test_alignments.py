import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kmeans.alignments import read_ctm
from kmeans.quality import agreement
from zipssl.errors import UserError

CLEAN = "a 1 0.00 0.05 SIL\na 1 0.05 0.03 ʃ\na 1 0.12 0.04 SIL\n"


def frames_of(path, count=9):
    """The frames of cut a, with the symbols numbered as they first come in time."""
    numbers = {-1: -1}
    return [numbers.setdefault(each, len(numbers) - 1) for each in read_ctm(path).symbols_of_frames("a", count, 50)]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace(" ", "\t").encode(),
        CLEAN.replace(".", ",").encode(),
        CLEAN.replace("\n", " 0.98\n\n").encode(),
        f";; aligned last week\n{CLEAN}".encode(),
        "\n".join(reversed(CLEAN.splitlines())).encode(),
    ],
)
def test_every_way_of_saving_gives_the_same_frames(tmp_path, saved):
    (tmp_path / "x.ctm").write_bytes(saved)
    assert frames_of(tmp_path / "x.ctm") == [0, 0, 1, 1, -1, -1, 0, 0, -1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a 0.2 0.1 B", "line 4: this line has 4"),
        ("a 1 0.2 soon B", "line 4: 'soon'"),
        ("a 1 0.2 -0.1 B", "line 4: '-0.1'"),
        ("a 1 nan 0.1 B", "line 4: 'nan'"),
        ("a 1 0.01 0.1 B", "line 4: this phone overlaps the one on line 1"),
    ],
)
def test_a_faulty_line_is_named(tmp_path, line, words):
    (tmp_path / "x.ctm").write_text(CLEAN + line, encoding="utf-8")
    with pytest.raises(UserError, match=words):
        read_ctm(tmp_path / "x.ctm")


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 30)), min_size=1, max_size=20))
def test_frames_written_as_a_ctm_come_back(tmp_path_factory, runs):
    path = tmp_path_factory.getbasetemp() / "runs.ctm"
    starts = np.cumsum([0, *(length for _, length in runs)])
    lines = [f"a 1 {start / 100} {length / 100} P{phone}" for (phone, length), start in zip(runs, starts, strict=False)]
    path.write_text("\n".join(lines))
    numbers = {}
    at_100_hz = [numbers.setdefault(phone, len(numbers)) for phone, length in runs for _ in range(length)]
    alignments = read_ctm(path)
    assert alignments.symbols_of_frames("a", len(at_100_hz), 100).tolist() == at_100_hz
    assert alignments.symbols_of_frames("a", len(at_100_hz) // 2, 50).tolist() == at_100_hz[1::2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no alignments"),
        ("other 1 0 1 A", "such as other"),
        ("dev00 1 0 1900 A", "line 1: this phone ends at 1900 s, but cut dev00 lasts 2.00 s"),
    ],
)
def test_alignments_of_other_audio_are_refused_before_labelling(refused, tmp_path, text, words):
    (tmp_path / "x.ctm").write_text(text)
    assert words in refused("--alignments", tmp_path / "x.ctm")


def test_purities_of_a_known_table():
    """Each of two phones has two clusters to itself."""
    expected = {"pnmi": 1.0, "phone_purity": 1.0, "cluster_purity": 0.625}
    assert agreement(np.array([[3, 1, 0, 0], [0, 0, 2, 2]])) == pytest.approx(expected)
    assert agreement(np.ones((3, 4), dtype=int))["pnmi"] == pytest.approx(0, abs=1e-12)
