"""The splits that a corpus or a flag names are kept, and no audio of dev or test reaches train."""

import json
import shutil

import pytest

from manifests.splits import split_of
from tests.manifests.corpora import (
    cuts_of,
    lhotse_cut,
    refusal,
    run_check,
    run_prepare,
    splits_of,
    write,
    write_audio,
    write_corpus,
    write_lines,
)

EXPECTED = {"train": {"u1": "one cat", "u2": "two dogs"}, "dev": {"u3": "three hens"}, "test": {"u4": "four owls"}}
CLIPS = [(split, clip, text) for split, texts in EXPECTED.items() for clip, text in texts.items()]


def audio(pattern):
    return {pattern.format(split=split, clip=clip): 0.5 for split, clip, _ in CLIPS}


def listing(name, line, header=None, rename=None):
    """Files with a line for each clip. `name` may hold the split, which `rename` spells in another way."""
    files = {}
    for split, clip, text in CLIPS:
        fields = {"split": (rename or {}).get(split, split), "clip": clip, "text": text}
        lines = files.setdefault(name.format(**fields), [header] if header else [])
        lines.append(line(**fields) if callable(line) else line.format(**fields))
    return files


def nested_segments(split, clip, text):
    segment = {"begin_time": 0, "end_time": 0.5, "text_tn": text, "subsets": [split.upper()]}
    return {"path": f"audio/{clip}.wav", "duration": 0.5, "segments": [segment]}


FLAT, BY_SPLIT = audio("audio/{clip}.wav"), audio("audio/{split}/{clip}.wav")
LAYOUTS = {
    "a split column": FLAT | listing("all.tsv", "{clip}.wav\t{text}\t{split}", "audio_file\ttranscription\tsplit"),
    "a column with another name": FLAT
    | listing("all.csv", "{split};{clip}.wav;{text}", "Teil;path;text", {"dev": "Validation", "test": "TEST"}),
    "a column with longer names": FLAT
    | listing("all.csv", "{clip}.wav,{text},{split}", "path,text,group", {"train": "train-100", "dev": "dev-clean"}),
    "a column without a header": FLAT | listing("all.csv", "{clip}.wav,{text},{split}"),
    "only paths and splits": FLAT | listing("audio/{clip}.txt", "{text}") | listing("parts.csv", "{clip}.wav,{split}"),
    "a key with another name": FLAT
    | listing("all.jsonl", lambda split, clip, text: {"audio": f"{clip}.wav", "text": text, "usage": split}),
    "a custom field of lhotse": FLAT
    | listing(
        "cuts.jsonl", lambda split, clip, text: lhotse_cut(clip, f"{clip}.wav", 0.5, text, custom={"split": split})
    ),
    "a split key": FLAT
    | listing("all.jsonl", lambda split, clip, text: {"audio": f"{clip}.wav", "text": text, "split": split}),
    "one table above the folders": BY_SPLIT | listing("metadata.csv", "audio/{split}/{clip}.wav,{text}", "file,text"),
    "a table in each folder": BY_SPLIT | listing("audio/{split}/metadata.csv", "{clip}.wav,{text}", "file_name,text"),
    "tables of bare names": BY_SPLIT | listing("{split}.tsv", "{clip}.wav\t{text}"),
    "Kaldi folders beside the audio": audio("WAVE/S{clip}/{clip}.wav")
    | listing("{split}/wav.scp", "{clip} WAVE/S{clip}/{clip}.wav")
    | listing("{split}/text", "{clip} {text}"),
    "cuts with no set named train, and noise": FLAT
    | listing(
        "fbank/giga_cuts_{split}.jsonl",
        lambda split, clip, text: lhotse_cut(clip, f"audio/{clip}.wav", 0.5, text),
        rename={"train": "XS", "dev": "DEV", "test": "TEST"},
    )
    | {"musan/hum.wav": 0.5, "fbank/musan_cuts.jsonl": [lhotse_cut("hum", "musan/hum.wav", 0.5)]},
    "one list of transcripts": BY_SPLIT | listing("transcript/all_v0.8.txt", "{clip} {text}"),
    "a list of transcripts for each split": FLAT | listing("etc/an4_{split}.transcription", "{text} ({clip})"),
    "lists of held-out paths": FLAT
    | listing("audio/{clip}.txt", "{text}")
    | {"validation_list.txt": "audio/u3.wav\n", "testing_list.txt": "audio/u4.wav\n"},
    "lists of held-out ids beside a table": FLAT
    | listing("metadata.csv", "{clip}|{text}")
    | {"splits/val.txt": "u3\n", "splits/test.txt": "u4\n"},
    "a table of splits": FLAT
    | listing("transcripts.txt", "{clip} {text}")
    | listing("splits.csv", "{clip},{split}", "id,split"),
    "fairseq lists": FLAT
    | listing("lists/{split}.tsv", "{clip}.wav\t8000", "../audio", {"dev": "valid"})
    | listing("lists/{split}.wrd", "{text}", rename={"dev": "valid"}),
    "recordings with segments": FLAT | {"corpus.json": json.dumps({"audios": [nested_segments(*c) for c in CLIPS]})},
    "JSON keyed by split": FLAT
    | {"all.json": json.dumps({s: [{"wav": f"{c}.wav", "text": t[c]} for c in t] for s, t in EXPECTED.items()})},
    "a table of everything beside the splits": FLAT
    | listing("{split}.csv", "{clip}.wav,{text}", "path,text")
    | listing("all.csv", "{clip}.wav,{text}", "path,text"),
    "a table of everything beside the held-out ones": FLAT
    | listing("all.csv", "{clip}.wav,{text}", "path,text")
    | {"dev.csv": "path,text\nu3.wav,three hens\n", "test.csv": "path,text\nu4.wav,four owls\n"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_split_that_the_corpus_names_is_kept(layout, tmp_path):
    ledger = run_prepare(tmp_path / "out", write_corpus(tmp_path / "corpus", LAYOUTS[layout])).result["ledger"]
    assert splits_of(tmp_path / "out") == EXPECTED
    assert [ledger["audio_files"][split] for split in EXPECTED] == [2, 1, 1]
    assert [ledger["transcripts"][split] for split in EXPECTED] == [2, 1, 1]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train-clean-100", "train"),
        ("train_nodev", "train"),
        ("tr_no_dev", "train"),
        ("no_test.tsv", "test"),
        ("train_dev", "dev"),
        ("ValidationSet", "dev"),
        ("librispeech_cuts_test-other.jsonl.gz", "test_other"),
        ("test-00001-of-00002.csv", "test"),
        ("eval92", "test_92"),
        ("validated.tsv", None),
        ("protest", None),
        ("train_test_split", None),
    ],
)
def test_names_of_splits(name, split):
    assert split_of(name) == split


def stems(out):
    return {split: set(texts) for split, texts in splits_of(out).items()}


def test_dev_and_test_are_repeatable_and_leave_train(tmp_path):
    root, out = write_corpus(tmp_path / "all", {f"{name}/{name}1.wav": 0.5 for name in "abcdef"}), tmp_path / "out"
    flags = ["--dev", root / "b", "--dev", root / "c", "--test", root / "d", "--test", f"noisy={root / 'e'}"]
    result = run_prepare(out, root, *flags).result
    assert stems(out) == {"train": {"a1", "f1"}, "dev": {"b1", "c1"}, "test": {"d1"}, "test_noisy": {"e1"}}
    assert result["test"]["cuts"] == 2 and list(result["test_sets"]) == ["test", "test_noisy"]
    assert run_check("--manifest-dir", out).result["splits"].keys() == stems(out).keys()

    run_prepare(out, root, "--dev", root / "a", "--test", root / "a", "--test", root / "b")
    assert stems(out) == {"train": {"c1", "d1", "e1", "f1"}, "dev": {"a1"}, "test_a": {"a1"}, "test_b": {"b1"}}
    assert (out / "previous" / "cuts_test_noisy.jsonl.gz").exists()
    assert "none is left to train on" in refusal(out, root / "a", "--test", root)
    assert "NAME=SOURCE" in refusal(out, root, "--test", f"../up={root / 'a'}")


def test_flags_beside_the_splits_of_the_corpus(tmp_path):
    root, out = write_corpus(tmp_path / "corpus", BY_SPLIT) / "audio", tmp_path / "out"
    own = {split: set(texts) for split, texts in EXPECTED.items()}
    dev, test = write_audio(tmp_path / "x.wav"), write_audio(tmp_path / "y.wav")
    run_prepare(out, *root.iterdir())
    assert stems(out) == own
    run_prepare(out, root, "--test", root / "test")
    assert stems(out) == own
    run_prepare(out, *root.iterdir(), "--test", test)
    assert stems(out) == own | {"test": {"y"}, "test_corpus": {"u4"}}
    assert "u3.wav" in run_prepare(out, root, "--dev", dev, "--test", test).messages
    assert stems(out) == {"train": own["train"], "dev": {"x"}, "test": {"y"}, "test_corpus": {"u4"}}
    run_prepare(out, root, "--corpus-splits", 0, "--dev-fraction", 0)
    assert stems(out) == {"train": {"u1", "u2", "u3", "u4"}, "dev": set()}
    shutil.rmtree(root / "train")
    assert "what they name dev is the train set" in run_prepare(out, root).messages
    assert stems(out) == {"train": {"u3"}, "dev": set(), "test": {"u4"}}


def test_test_sets_with_one_name_are_kept_apart(tmp_path):
    write_corpus(tmp_path, dict.fromkeys(["own/a.wav", "own/test-x/b.wav", "x/test/c.wav", "y/test/d.wav"], 0.5))
    flags = ["--test", tmp_path / "x" / "test", "--test", tmp_path / "y" / "test", "--dev-fraction", 0]
    run_prepare(tmp_path / "out", tmp_path / "own", *flags)
    tests = {"test_x_corpus": {"b"}, "test_x": {"c"}, "test_y": {"d"}}
    assert stems(tmp_path / "out") == {"train": {"a"}, "dev": set()} | tests


def test_test_sets_of_a_corpus_may_overlap(tmp_path):
    lists = {
        "train.csv": "path\nu1.wav\nu2.wav\n",
        "test.csv": "path\nu3.wav\nu4.wav\n",
        "test_hard.csv": "path\nu4.wav",
    }
    run_prepare(tmp_path / "out", write_corpus(tmp_path / "corpus", FLAT | lists), "--dev-fraction", 0)
    assert stems(tmp_path / "out") == {"train": {"u1", "u2"}, "dev": set(), "test": {"u3", "u4"}, "test_hard": {"u4"}}


def test_a_test_set_needs_no_train_set_but_is_not_added_to_one(tmp_path):
    root = write_corpus(tmp_path / "corpus", FLAT)
    run_prepare(tmp_path / "alone", "--test", root)
    assert stems(tmp_path / "alone") == {"test": {"u1", "u2", "u3", "u4"}}
    assert run_check("--manifest-dir", tmp_path / "alone").status == 0
    run_prepare(tmp_path / "out", root)
    assert "Give their sources too" in refusal(tmp_path / "out", "--test", root)
    assert "SOURCE is missing" in refusal(tmp_path / "out")


def test_links_copies_and_overlapping_segments_stay_out_of_train(tmp_path):
    root = write_corpus(tmp_path / "corpus", {"held.wav": 1, "tape.wav": 3, "more/own.wav": 1})
    (root / "more" / "link.wav").symlink_to(root / "held.wav")
    shutil.copyfile(root / "held.wav", root / "more" / "copy.wav")
    test = write(root / "held.csv", "path,start,end\nheld.wav,0,1\ntape.wav,1,2\n")
    train = write(root / "parts.csv", "id,path,start,end\nbefore,tape.wav,0,1\nacross,tape.wav,1.5,3\n")
    outcome = run_prepare(tmp_path / "out", train, root / "more", "--test", test, "--dev-fraction", 0)
    assert set(cuts_of(tmp_path / "out", ["train"])) == {"before", "own"}
    assert "copy.wav" in outcome.messages and "too optimistic: " + str(root / "tape.wav") in outcome.messages


def test_a_linked_test_folder_and_one_inside_a_folder_named_train_are_held_out(tmp_path):
    root = write_corpus(tmp_path / "corpus", {"all/anna/a.wav": 1, "all/bob/b.wav": 1})
    (root / "test").symlink_to("all/bob")
    (root / "all" / "bob" / "up").symlink_to(root)
    run_prepare(tmp_path / "out", root, "--dev-fraction", 0)
    assert stems(tmp_path / "out") == {"train": {"a"}, "dev": set(), "test": {"b"}}
    write_corpus(tmp_path / "project" / "training_data", LAYOUTS["one table above the folders"])
    run_prepare(tmp_path / "out", tmp_path / "project")
    assert splits_of(tmp_path / "out") == EXPECTED


def test_split_folders_of_links_give_each_clip_once_with_its_words(tmp_path):
    root = write_corpus(tmp_path / "corpus", FLAT | listing("{split}/{clip}.txt", "{text}"))
    for split, clip, _ in CLIPS:
        (root / split / f"{clip}.wav").symlink_to(f"../audio/{clip}.wav")
    (root / "training").symlink_to("audio")
    result = run_prepare(tmp_path / "out", root).result
    assert splits_of(tmp_path / "out") == EXPECTED and result["train"]["cuts"] == 2


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        (listing("{split}/wav.scp", "{clip} audio/{clip}.wav", rename={"dev": "cv", "test": "tt"}), "cv/wav.scp"),
        ({"all.csv": "path,kind\nu1.wav,read\nu4.wav,test\n"}, "split=NAME): kind is test"),
    ],
)
def test_what_may_be_a_split_is_named_in_a_warning(files, warning, tmp_path):
    messages = run_prepare(tmp_path / "out", write_corpus(tmp_path / "corpus", FLAT | files)).messages
    assert any(line.startswith("warning") and warning in line for line in messages.splitlines()), messages


def test_a_converted_copy_of_test_audio_stays_out_of_train(tmp_path):
    files = {"flac/held.flac": 1, "flac/own.flac": 1, "flac/other.flac": 1, "test/held.wav": 1, "test/other.wav": 2}
    run_prepare(tmp_path / "out", write_corpus(tmp_path / "corpus", files), "--dev-fraction", 0)
    assert stems(tmp_path / "out")["train"] == {"own", "other"}


@pytest.mark.parametrize(
    ("files", "held_out", "warning"),
    [
        ({"all.csv": "path,is_test\nu1.wav,0\nu2.wav,False\nu4.wav,True\n"}, {"u4"}, ""),
        ({"all.csv": "path,is_train\nu1.wav,1\nu2.wav,True\nu4.wav,0\n"}, {"u4"}, ""),
        ({"veri_test.txt": "1 audio/u1.wav audio/u2.wav\n"}, None, "veri_test.txt"),
        ({"lists/test.lst": "u4 audio/u4.wav 500.0 four owls\n"}, {"u4"}, "test.lst"),
        ({"splits.json": '{"test": ["u4"]}'}, None, "splits.json"),
    ],
)
def test_an_unusual_list_of_test_clips_is_kept_or_named(files, held_out, warning, tmp_path):
    root = write_corpus(tmp_path / "corpus", FLAT | listing("audio/{clip}.txt", "{text}") | files)
    messages = run_prepare(tmp_path / "out", root).messages
    assert stems(tmp_path / "out").get("test") == held_out
    assert ("named like a split" in messages) == bool(warning) and warning in messages


def test_the_input_of_a_test_sets_command_stays_out_of_train(tmp_path):
    root = write_corpus(tmp_path / "corpus", {"wav/a.wav": 1, "tapes/held.wav": 1})
    write(root / "test" / "wav.scp", f"u cat '{root}/tapes/held.wav' |\n")
    for words in ([root], [root / "wav", root / "tapes", "--test", root / "test"]):
        result = run_prepare(tmp_path / "out", *words, "--allow-commands").result
        assert list(cuts_of(tmp_path / "out", ["train"])) == ["a"] and result["ledger"]["audio_files"]["found"] == 2


def test_copies_follow_a_drawn_dev_clip_and_a_placeholder_corpus_only_warns(tmp_path):
    root, out = write_corpus(tmp_path / "corpus", FLAT) / "audio", tmp_path / "out"
    for clip in list(root.iterdir()):
        shutil.copyfile(clip, clip.with_stem(f"{clip.stem}-again"))
    run_prepare(out, root)
    assert len(stems(out)["train"]) == 6 and len({stem[:2] for stem in stems(out)["dev"]}) == 1
    for clip in set(root.iterdir()) - {root / "u1.wav"}:
        shutil.copyfile(root / "u1.wav", clip)
    assert "too optimistic" in run_prepare(out, root).messages and len(stems(out)["train"]) == 7


def test_a_copy_of_the_dev_folder_is_no_train_set(tmp_path):
    dev = write_corpus(tmp_path / "held", {"a.wav": 1, "b.wav": 1})
    message = refusal(tmp_path / "out", shutil.copytree(dev, tmp_path / "copy"), "--dev", dev)
    assert "train" in message and not list(tmp_path.glob("out/cuts_*"))


def test_check_finds_test_audio_in_train(tmp_path):
    write_corpus(tmp_path, {"a.wav": 1, "b.wav": 1, "c.wav": 1})
    shutil.copyfile(tmp_path / "c.wav", tmp_path / "copy.wav")
    for split, names in {"train": ["a", "c", "copy"], "dev": ["b"], "test_x": ["c"]}.items():
        write_lines(tmp_path / f"cuts_{split}.jsonl.gz", [lhotse_cut(name, f"{name}.wav") for name in names])
    outcome = run_check("--manifest-dir", tmp_path)
    assert outcome.status == 1 and outcome.result["counts"] == {"recording in train and test": 2}
    run_check("--manifest-dir", tmp_path, "--clean-dir", tmp_path / "clean")
    assert stems(tmp_path / "clean") == {"train": {"a"}, "dev": {"b"}, "test_x": {"c"}}


def test_known_corpora_come_through_the_recipes_of_lhotse(tmp_path):
    texts = {"data_aishell/transcript/aishell_transcript_v0.8.txt": [f"{clip} 你好 {clip}" for _, clip, _ in CLIPS]}
    files = audio("data_aishell/wav/{split}/S1/{clip}.wav") | texts | {"data_aishell/wav/train/S1/mute.wav": 0.5}
    root, out = write_corpus(tmp_path / "corpus", files), tmp_path / "out"
    outcome = run_prepare(out, "--recipe", "aishell", root)
    assert splits_of(out) == {split: {clip: f"你好{clip.upper()}" for clip in EXPECTED[split]} for split in EXPECTED}
    assert outcome.result["ledger"]["audio_files"]["found"] == 5 and "mute.wav" in outcome.messages
    assert "Did you mean aishell" in refusal(out, "--recipe", "aishel", root)
    assert "aishell recipe cannot read" in refusal(out, "--recipe", "aishell", root / "data_aishell")
    assert "No such option" in refusal(out, "--recipe", "aishell --flac", root)
