"""Each format gives the right cuts, however its files were saved."""

import csv
import datetime
import gzip
import io
import json
import shutil

import numpy as np
import openpyxl
import pytest
import yaml

from tests.manifests.corpora import (
    Seen,
    cuts_of,
    entries,
    lhotse_cut,
    prepared,
    recording,
    refusal,
    run_check,
    run_prepare,
    supervision,
    write,
    write_audio,
    write_lines,
)
from zipssl.data.corpus import Corpus
from zipssl.data.labels.store import LabelStore

TEXTS = {"a1": "Hello, world", "b2": 'Café "crème"; 3.5', "c3": "广州市 Straße"}
WHOLE = {name: Seen(f"{name}.wav", 0.0, 2.0, text, None) for name, text in TEXTS.items()}
PARTS = {name: Seen(f"{name}.wav", 0.25, 1.5, text, f"s{name}") for name, text in TEXTS.items()}


@pytest.fixture
def corpus(tmp_path):
    for name in TEXTS:
        write_audio(tmp_path / "corpus" / "clips" / f"{name}.wav", 2.0)
    return tmp_path / "corpus"


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def segment_rows(path=lambda name: f"clips/{name}.wav"):
    rows = [[name, path(name), text, f"s{name}", "0.25", "1.75"] for name, text in TEXTS.items()]
    return [["id", "path", "text", "speaker", "start", "end"], *rows]


def format_files(kind, path):
    """(the files, of which the first is the source; the cuts that they describe)."""

    def lines(line):
        return "".join(line(name, text) + "\n" for name, text in TEXTS.items())

    cuts = [
        lhotse_cut(n, path(n), 2.0, start=0.25, duration=1.5, supervisions=[supervision(n, 0, 1.5, t, speaker=f"s{n}")])
        for n, t in TEXTS.items()
    ]
    nemo = {"offset": 0.25, "duration": 1.5}
    if kind in ("csv", "tsv"):
        return {"list": table(segment_rows(path), "," if kind == "csv" else "\t")}, PARTS
    return {
        "cuts": ({"list": "".join(json.dumps(cut, ensure_ascii=False) + "\n" for cut in cuts)}, PARTS),
        "old cuts": ({"list": json.dumps([cut | {"type": "Cut"} for cut in cuts], indent=2)}, PARTS),
        "yaml cuts": ({"list": yaml.safe_dump(cuts, allow_unicode=True)}, PARTS),
        "recordings": (
            {
                "recordings": lines(lambda n, t: json.dumps(recording(path(n), 2.0) | {"id": f"r{n}"})),
                "supervisions": lines(lambda n, t: json.dumps(supervision(n, 0.25, 1.5, t, f"r{n}", speaker=f"s{n}"))),
            },
            PARTS,
        ),
        "kaldi": ({"wav.scp": lines(lambda n, t: f"{n} {path(n)}"), "text": lines(lambda n, t: f"{n} {t}")}, WHOLE),
        "kaldi segments": (
            {
                "wav.scp": lines(lambda n, t: f"r{n}\t{path(n)}"),
                "segments": lines(lambda n, t: f"{n} r{n} 0.25 1.75"),
                "text": lines(lambda n, t: f"{n}  {t}"),
                "utt2spk": lines(lambda n, t: f"{n} s{n}"),
            },
            PARTS,
        ),
        "fairseq": (
            {
                "list.tsv": path("a1")[: -len("/a1.wav")] + "\n" + lines(lambda n, t: f"{n}.wav\t32000"),
                "list.wrd": lines(lambda n, t: t),
            },
            WHOLE,
        ),
        "nemo": (
            {
                "list": lines(
                    lambda n, t: json.dumps({"audio_filepath": path(n), "text": t, "speaker": f"s{n}", "id": n} | nemo)
                )
            },
            PARTS,
        ),
        "common voice": (
            {"list": "client_id\tpath\tsentence\tage\n" + lines(lambda n, t: f"\t{n}.wav\t{t}\t")},
            WHOLE,
        ),
        "ljspeech": ({"list": lines(lambda n, t: f"{n}|{t}|{t}")}, WHOLE),
    }[kind]


SAVINGS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 with CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16BE unmarked": lambda text: text.encode("utf-16-be"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n") + " \n").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "copied from Markdown": lambda text: f"```text\n{text}\n```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}
PATHS = {
    "relative": lambda name: f"clips/{name}.wav",
    "Windows": lambda name: f"C:\\Users\\me\\My corpus\\Clips\\{name}.WAV",
    "moved": lambda name: f"/old/disk/corpus/clips/{name}.wav",
}
KINDS = ["csv", "tsv", "cuts", "old cuts", "yaml cuts", "recordings", "kaldi", "kaldi segments", "fairseq", "nemo"]


@pytest.mark.parametrize("kind", [*KINDS, "common voice", "ljspeech"])
def test_every_way_of_saving_gives_the_same_cuts(kind, corpus, tmp_path):
    ways = [(saving, "relative") for saving in SAVINGS] + [("clean", "Windows"), ("clean", "moved")]
    dev_sets = []
    for saving, paths in ways:
        files, expected = format_files(kind, PATHS[paths])
        for name, text in files.items():
            (corpus / name).write_bytes(SAVINGS[saving](text))
        for source in [corpus / next(iter(files))] + [corpus] * (saving == "clean"):
            found = prepared(tmp_path / "out", source)
            assert {name.lower(): cut for name, cut in found.items()} == expected, (saving, paths, source)
            dev_sets.append(list(cuts_of(tmp_path / "out", ["dev"])))
    assert all(ids == dev_sets[0] for ids in dev_sets)


def with_decimal_commas(rows):
    return [[*row[:4], *(cell.replace(".", ",") for cell in row[4:])] for row in rows]


TABLES = {
    "semicolons and decimal commas": lambda rows: table(with_decimal_commas(rows), ";"),
    "quoted decimal commas": lambda rows: table(with_decimal_commas(rows)),
    "Excel's separator line": lambda rows: "sep=;\n" + table(rows, ";"),
    "other case and order": lambda rows: table([[c.upper() for c in rows[0][::-1]], *(row[::-1] for row in rows[1:])]),
    "titles and padding": lambda rows: table([["Audio, by speaker", "", ""], [""] * 6, *rows, [""] * 6, ["Total", ""]]),
    "an index column": lambda rows: table([[number or "", *row] for number, row in enumerate(rows)]),
    "usual names": lambda rows: table(
        [["Utt ID", "File name", "Transcription", "spk", "Begin (s)", "Stop"], *rows[1:]]
    ),
    "milliseconds": lambda rows: table(
        [[*rows[0][:4], "start_ms", "Duration [ms]"], *([*r[:4], 250, 1500] for r in rows[1:])]
    ),
    "clock times": lambda rows: table([rows[0], *([*row[:4], "0:00.25", "00:00:01,750"] for row in rows[1:])]),
    "two tables joined": lambda rows: table([*rows[:2], rows[0], *rows[1:]]),
}


@pytest.mark.parametrize("change", TABLES)
def test_tables_as_people_type_them(change, corpus, tmp_path):
    assert prepared(tmp_path / "out", write(corpus / "list.txt", TABLES[change](segment_rows()))) == PARTS


def test_kaldi_and_fairseq_after_a_spreadsheet(corpus, tmp_path):
    files, _ = format_files("kaldi segments", PATHS["relative"])
    for name, text in files.items():
        write(corpus / "k" / name.upper(), text.replace("0.25 1.75", "0,25 1,75"))
    assert prepared(tmp_path / "out", corpus / "k") == PARTS
    write(corpus / "list.LTR", "".join(" ".join(text.replace(" ", "|")) + " |\n" for text in TEXTS.values()))
    source = write(corpus / "list.csv", "Our list;\nclips;\n" + "".join(f"{name}.wav;32000\n" for name in TEXTS))
    assert prepared(tmp_path / "out", source) == WHOLE


def test_workbook_with_a_title_a_notes_sheet_and_time_cells(corpus, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet()
    header, *rows = segment_rows()
    for row in [["Recordings"], [], header, *([*r[:4], 0.25, datetime.timedelta(seconds=1.75)] for r in rows)]:
        sheet.append(row)
    workbook.save(corpus / "list.dat")
    assert prepared(tmp_path / "out", corpus / "list.dat") == PARTS


def test_unescaped_quotes_do_not_swallow_rows(corpus, tmp_path):
    source = write(corpus / "validated.tsv", 'path\tsentence\na1.wav\t"Open\nb2.wav\t"So," he said\nc3.wav\tshut"\n')
    texts = [cut.text for _, cut in sorted(prepared(tmp_path / "out", source).items())]
    assert texts == ['"Open', '"So," he said', 'shut"']


def test_other_languages_and_encodings_can_be_named(corpus, tmp_path):
    source = write(corpus / "liste.csv", "Satz;Datei\nGrüße;a1.wav\nso;b2.wav\n", "cp1252")
    assert "liste.csv, line 2: the text is not UTF-8" in refusal(tmp_path / "out", source)
    assert "--columns text=NAME" in run_prepare(tmp_path / "out", source, "--encoding", "cp1252").messages
    assert prepared(tmp_path / "out", source, "--encoding", "cp1252", "--columns", "text=Satz")["a1"].text == "Grüße"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("path,text\na1.wav,yes\nb2.wav,no, thanks\n", 3, "3 cells"),
        ("path,text,Text\na1.wav,yes,no\n", 1, "two columns are named"),
        ('path,start,end\na1.wav,0.5,1.5\nb2.wav,0.5,"1,250"\n', 3, "ambiguous"),
        ("path,start,end\n\na1.wav,soon,1\n", 3, "not a time"),
        ("path,start,end\na1.wav,1,0.5\n", 2, "not after the start"),
        ("path,start,end\na1.wav,250,1750\n", 2, "read as seconds"),
        ("path,text,speaker\na1.wav,x,\n,y,z\n", 3, "no audio file"),
        ("path,text\na1.wav,yes\na1.wav,no\n", 3, "another transcript"),
        ("id,path\nx,a1.wav\nx,b2.wav\n", 3, "duplicate"),
        ("a1.wav,anna,yes\nb2.wav,bob,no\n", 1, "no header"),
        ('{"audio_filepath": "a1.wav"}\n{"audio_filepath": "b2.wav"\n', 2, "truncated"),
        ("clips\na1.wav\tNaN\nb2.wav\t32000\nc3.wav\t32000\n", 2, "number of samples"),
        ("clips\na1.wav\t32000\n" + "b2.wav\t32000\n" * 30 + "c3\tlong\n", 33, "number of samples"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_line_and_cause(text, line, cause, corpus, tmp_path):
    message = refusal(tmp_path / "out", write(corpus / "list", text))
    assert f"{corpus / 'list'}, line {line}: " in message and cause in message


def test_a_corpus_keeps_its_own_splits(corpus, tmp_path):
    for split, names in {"train": ["a1"], "dev": ["b2"], "test": ["c3"], "validated": TEXTS}.items():
        write(corpus / f"{split}.tsv", "client_id\tpath\tsentence\n" + "".join(f"x\t{n}.wav\tyes\n" for n in names))
    assert "test.tsv" in run_prepare(tmp_path / "out", corpus).messages
    assert [list(cuts_of(tmp_path / "out", [split])) for split in ("train", "dev")] == [["a1"], ["b2"]]


def test_plain_folders(tmp_path):
    root = tmp_path / "corpus"
    for name in ["anna/001.wav", "bob/001.WAV", "bob/two.flac", "19/198/19-198-0001.flac"]:
        write_audio(root / name)
    write_audio(root / "bob" / "nameless", format="WAV")
    write(root / "anna" / "001.TXT", "first\r\nline\r\n", "utf-16")
    write(root / "bob" / "two.txt", " \n")
    write(root / "19" / "198" / "19-198.trans.txt", "19-198-0001 READ SPEECH\n")
    for junk in ["bob/._001.wav", "README.txt", "__MACOSX/bob/001.wav"]:
        write(root / junk, "Licence © 1999", "cp1252")
    (root / "bob" / "loop").symlink_to(root)
    found = {name: (cut.text, cut.speaker) for name, cut in prepared(tmp_path / "out", root).items()}
    assert found == {
        "anna-001": ("first line", None),
        "bob-001": (None, None),
        "two": (None, None),
        "nameless": (None, None),
        "19-198-0001": ("READ SPEECH", "19"),
    }


def test_a_table_may_cover_part_of_its_folder(corpus, tmp_path):
    write(corpus / "metadata.csv", "file_name,transcription\nclips/b2.wav,yes\n")
    assert {name: cut.text for name, cut in prepared(tmp_path / "out", corpus).items()} == {
        "a1": None,
        "b2": "yes",
        "c3": None,
    }


def test_transcripts_in_a_parallel_folder(corpus, tmp_path):
    for name, text in TEXTS.items():
        write(corpus / "txt" / f"{name}.txt", text)
    assert prepared(tmp_path / "out", corpus) == WHOLE


def test_audio_that_a_manifest_elsewhere_describes_is_not_read_twice(corpus, tmp_path):
    for name, text in format_files("kaldi segments", PATHS["relative"])[0].items():
        write(corpus / "data" / name, text)
    write_audio(corpus / "extra" / "d4.wav")
    assert prepared(tmp_path / "out", corpus) == PARTS | {"d4": Seen("d4.wav", 0.0, 1.0, None, None)}


def test_a_long_cut_gives_its_supervisions_and_perturbed_copies_are_left_out(corpus, tmp_path):
    audio = corpus / "clips" / "a1.wav"
    said = [supervision("u1", 0.25, 0.5, "one"), supervision("u2", 1.0, 0.75, "two")]
    faster = recording(audio, 1.8, transforms=[{"name": "Speed", "kwargs": {"factor": 1.1}}])
    cuts = [lhotse_cut("meeting", audio, 2.0, supervisions=said), lhotse_cut("sp", audio, 1.8, recording=faster)]
    source = write_lines(corpus / "cuts.jsonl.gz", cuts)
    assert prepared(tmp_path / "out", source) == {"meeting": Seen("a1.wav", 0.0, 2.0, "one two", None)}
    assert prepared(tmp_path / "out", source, "--max-cut-duration", 1.5) == {
        "u1": Seen("a1.wav", 0.25, 0.5, "one", None),
        "u2": Seen("a1.wav", 1.0, 0.75, "two", None),
    }


def stored_labels(out):
    found = {}
    for split in ("train", "dev"):
        corpus = Corpus.of_split(out, split)
        store = LabelStore.open(out / "labels", split, corpus)
        found |= {corpus.cut_id(row): store.get(row).tolist() for row in range(len(corpus))}
    return found


@pytest.mark.parametrize("rate_hz", [50, 100])
def test_icefall_and_fairseq_labels_are_imported(rate_hz, corpus, tmp_path):
    rng, out = np.random.default_rng(0), tmp_path / "out"
    labels = {name: rng.integers(100, size=2 * rate_hz - 1).tolist() for name in TEXTS}
    words = {name: " ".join(map(str, values)) for name, values in labels.items()}
    cuts = [lhotse_cut(name, f"clips/{name}.wav", 2.0, custom={"kmeans": words[name]}) for name in TEXTS]
    write(corpus / "list.km", "\n".join(words.values()))
    fairseq = write(corpus / "list.tsv", format_files("fairseq", PATHS["moved"])[0]["list.tsv"])
    for source in (write_lines(corpus / "cuts.jsonl", cuts), fairseq):
        shutil.rmtree(out, ignore_errors=True)
        assert run_prepare(out, source).result["labels"]["rate_hz"] == rate_hz
        assert stored_labels(out) == labels

    write(corpus / "list.km", "\n".join([words["a1"], words["b2"][:60], words["c3"]]))
    assert "cut b2 has" in refusal(out, fairseq)
    write(corpus / "list.km", words["a1"])
    assert "list.km: it has 1 line," in refusal(out, fairseq)
    assert stored_labels(out) == labels
    (corpus / "list.km").unlink()
    partly = run_prepare(tmp_path / "other", corpus / "cuts.jsonl", write_audio(tmp_path / "more.wav"))
    assert partly.result["labels"] is None and "only 3 of 4 cuts came with labels" in partly.messages


def test_public_lhotse_and_kaldi_corpora(shared, tmp_path):
    texts = [cut.text for cut in prepared(tmp_path / "a", shared / "formats/lhotse").values()]
    assert len(texts) == 3 and {"I'M ABIGAIL CLAFLIN YOU CAN CALL ME ABBIE", "IN EIGHTEEN THIRTEEN"} < set(texts)
    wenet = prepared(tmp_path / "b", shared / "formats/kaldi/wenet")
    assert wenet["test/resources/dataset/aishell-BAC009S0724W0121"][2:4] == (4.281, "广州市房地产中介协会分析")
    assert "--allow-commands" in refusal(tmp_path / "c", shared / "formats/kaldi/piped")


def test_public_fairseq_labels(shared, tmp_path):
    folder = shared / "formats/fairseq"
    shutil.copyfile(folder / "sample.base.L9.km500.km", tmp_path / "sample.base.L9.km500.km")
    run_prepare(tmp_path / "out", write(tmp_path / "sample.tsv", f"{folder}\n6313-76958-0021.flac\t190800\n"))
    store = LabelStore.open(tmp_path / "out/labels", "train", Corpus.of_split(tmp_path / "out", "train"))
    assert store.get(0).tolist() == list(map(int, (folder / "sample.base.L9.km500.km").read_text().split()))


def test_public_audio_of_every_kind(shared, tmp_path):
    run_prepare(tmp_path, shared / "formats/audio")
    assert len(entries(tmp_path)) == 5
    assert run_check("--manifest-dir", tmp_path).result["faults"] == []


def test_librispeech_ids_match_its_alignments(shared, tmp_path):
    cuts = prepared(tmp_path, shared / "speech/librispeech/dev")
    aligned = {line.split()[0] for line in (shared / "speech/librispeech/dev-phones.ctm").read_text().splitlines()}
    assert len(cuts) == 200 and aligned <= cuts.keys()
    assert all(cut.text and cut.speaker == name.split("-")[0] for name, cut in cuts.items())
