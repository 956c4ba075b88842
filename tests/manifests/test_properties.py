"""Seeded property tests of the parsers, the external sort and the pause finder."""

import csv
import io
import json
import random
import unicodedata
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manifests import prepare
from manifests.readers.columns import TimeParser
from manifests.readers.context import ReadContext
from manifests.readers.folders import read_source
from tests.manifests.corpora import lhotse_cut, recording, run, write, write_audio
from zipssl.audio.vad import split_at_pauses
from zipssl.data import json_files, sorting
from zipssl.data.text_files import TextFile

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
ALPHABET = "ab Z09,;|\t\"'\\#{}[]é广\u2028😀"
texts = st.lists(st.text(ALPHABET, max_size=12), min_size=1, max_size=6)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
line_ends = st.sampled_from(["\n", "\r\n"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("properties")
    for index in range(6):
        write_audio(folder / f"{index}.wav", 0.5)
    return folder


def read(path):
    context = ReadContext(prepare.PrepareSettings(source=(path,)), path.parent)
    return [(cut.audio, cut.text) for _, cut in read_source(path, context)]


def expected(folder, said):
    tidy = (unicodedata.normalize("NFC", " ".join(text.split())) or None for text in said)
    return [(str(folder / f"{index}.wav"), text) for index, text in enumerate(tidy)]


@settings(seeded, max_examples=150)
@given(
    said=st.lists(st.text(ALPHABET + "\n", max_size=12), min_size=1, max_size=6),
    order=st.permutations(["path", "text", "note"]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=encodings,
    end=line_ends,
)
def test_tables_read_back_what_the_csv_module_wrote(folder, said, order, delimiter, quoting, encoding, end):
    text = io.StringIO()
    writer = csv.DictWriter(text, order, delimiter=delimiter, quoting=quoting, lineterminator=end)
    writer.writeheader()
    writer.writerows({"path": f"{index}.wav", "text": words, "note": words[::-1]} for index, words in enumerate(said))
    assert read(write(folder / "table", text.getvalue(), encoding)) == expected(folder, said)


@seeded
@given(said=texts, encoding=encodings, end=line_ends, gap=st.sampled_from([" ", "\t", "   "]), random=st.randoms())
def test_kaldi_files_may_be_in_any_order(folder, said, encoding, end, gap, random):
    lines = [f"u{index}{gap}{words}{end}" for index, words in enumerate(said)]
    random.shuffle(lines)
    write(folder / "kaldi" / "text", "".join(lines), encoding)
    scp = "".join(f"u{index}{gap}{index}.wav{end}" for index in range(len(said)))
    assert read(write(folder / "kaldi" / "wav.scp", scp, encoding)) == expected(folder, said)


@seeded
@given(said=texts, encoding=encodings, end=line_ends)
def test_fairseq_lines_stay_with_their_audio(folder, said, encoding, end):
    write(folder / "list.wrd", "".join(words + end for words in said), encoding)
    rows = "".join(f"{index}.wav\t8000{end}" for index in range(len(said)))
    assert read(write(folder / "list.tsv", f"{folder}{end}{rows}", encoding)) == expected(folder, said)


@seeded
@given(said=texts, indent=st.sampled_from([None, 0, 2]), as_lines=st.booleans(), chunk=st.integers(8, 64))
def test_json_entries_do_not_depend_on_chunk_boundaries(folder, said, indent, as_lines, chunk):
    records = [{"n": [index, {"text": words}]} for index, words in enumerate(said)]
    text = "\n".join(map(json.dumps, records)) if as_lines else json.dumps(records, indent=indent, ensure_ascii=False)
    with patch.object(json_files, "_CHUNK_CHARS", chunk):
        assert [json.loads(each) for _, each in json_files.entries(TextFile(write(folder / "j", text)))] == records


@seeded
@given(milliseconds=st.integers(0, 10**8), mark=st.sampled_from(".,"))
def test_times_in_every_spelling(folder, milliseconds, mark):
    seconds, rest = divmod(milliseconds, 1000)
    clock = f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    grouped = f"{seconds:,}".replace(",", ",."[mark == ","])
    for spelled in [*(f"{whole}{mark}{rest:03}" for whole in (seconds, clock, grouped)), f"{milliseconds} ms"]:
        assert TimeParser(TextFile(folder)).seconds(spelled, "start", 1) == pytest.approx(milliseconds / 1000, abs=1e-7)


@pytest.mark.parametrize(
    "clean",
    [
        'path,text,start,end,channel\n0.wav,yes,0.1,0.4,0\n1.wav,"a, b",0,0.3,\n',
        '{"audio_filepath": "0.wav", "offset": 0.1, "duration": 0.3, "text": "yes"}\n{"audio_filepath": "1.wav"}\n',
        json.dumps([lhotse_cut("a", "0.wav", 0.5, "yes", custom={"kmeans": "1 " * 25})], indent=1),
        json.dumps(recording("0.wav", 0.5)),
        ".\n0.wav\t8000\n1.wav\t8000\n",
        "a 0.wav\nb 1.wav\n",
    ],
    ids=["table", "nemo", "cuts", "recordings", "fairseq", "kaldi"],
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(clean, folder, tmp_path):
    rng, statuses = random.Random(0), set()
    insertions = [b"", b"\0", b"\xff", b'"', b"-", b"\n", b",", b"[", b"null", b"e999", b"9" * 30, b" ", b"\\ud800"]
    for _ in range(40):
        at, data = rng.randrange(len(clean)), clean.encode()
        (folder / "damaged").write_bytes(data[:at] + rng.choice(insertions) + data[at + rng.choice([0, 1, 4, 999]) :])
        statuses.add(run(prepare.COMMAND, folder / "damaged", "--manifest-dir", tmp_path).status)
    assert statuses - {0} == {2}


@seeded
@given(rows=st.lists(st.tuples(*[st.sampled_from([0, 1, 256, 2**32, 2**64 - 1])] * 2)), block=st.integers(1, 9))
def test_the_external_sort_agrees_with_sorted(folder, rows, block):
    with patch.object(sorting, "BLOCK_ROWS", block), sorting.DiskTable(folder, "key", "value") as table:
        for row in rows:
            table.append(*row)
        assert [row for part in table.sorted_blocks() for row in part.tolist()] == sorted(rows)
        repeats = [pair for a, b in table.sorted_repeats() for pair in zip(a.tolist(), b.tolist(), strict=True)]
        assert repeats == [(a, b) for a, b in pairwise(sorted(rows)) if a[0] == b[0]]
        leaders = [row for _, part in table.sorted_groups() for row in part.tolist()]
        assert leaders == [min(other for other in rows if other[0] == row[0]) for row in sorted(rows)]


@settings(seeded, max_examples=25)
@given(
    stretches=st.lists(st.tuples(st.integers(0, 150), st.integers(10, 400)), min_size=1, max_size=4),
    gain=st.sampled_from([0.05, 1.0]),
    block=st.integers(1000, 100_000),
)
def test_pieces_hold_all_the_sound_and_little_silence(stretches, gain, block):
    loud = np.concatenate([np.repeat([False, True], np.multiply(frames, 320)) for frames in stretches])
    samples = (np.random.default_rng(0).normal(0, 0.2, len(loud)) * np.where(loud, gain, 1e-4)).astype(np.float32)
    pieces = list(split_at_pauses(np.split(samples, range(block, len(samples), block)), 4.0))
    kept = np.zeros(len(samples), int)
    for start, piece in pieces:
        assert len(piece) <= 4 * 16000 and np.array_equal(piece, samples[start : start + len(piece)])
        kept[start : start + len(piece)] += 1
    assert kept.max() == 1 and kept[loud].all()
    assert kept[~loud].sum() <= 16000 * len(stretches)
    assert [start for start, _ in pieces] == [start for start, _ in split_at_pauses([samples], 4.0)]
