"""What fine-tuning makes of transcripts as corpora write them, and of a user's own tokens."""

import gzip
import string

import numpy as np
import pytest

from finetune.task import FinetuneTask
from finetune.train import COMMAND
from tests.finetune import tones
from tests.train.kit import flags_for, train
from zipssl.asr.record import AsrRecord
from zipssl.checkpoint import load_checkpoint
from zipssl.errors import UserError

PLAIN = ["old oak", "tall pine", "wet moss", "dry fern"]
LETTER_LIST = ["<blank>", "<unk>", "<space>", *string.ascii_lowercase, "<sos/eos>"]


def write_manifests(folder, train_texts, dev_texts=PLAIN):
    """Clips of 2.5 s, which are too long to be joined."""
    for split, texts in (("train", train_texts), ("dev", dev_texts)):
        noise = np.random.default_rng(0).normal(0, 0.1, 40_000)
        clips = {f"{split}{index}": (noise, text) for index, text in enumerate(texts)}
        plain = tones.write_cuts(folder / "plain.jsonl", clips)
        (folder / f"cuts_{split}.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    return folder


def task_of(manifests, flags=""):
    return FinetuneTask(COMMAND.parse(flags_for("finetune", manifests, manifests / "exp", flags), "")[0], None)


def targets(task, split="train"):
    tokenizer, pairs = AsrRecord.from_dict(task.record).tokenizer, task.datasets[split].pairs
    return sorted(tokenizer.decode(pairs.tokens_of(row)) for row in pairs.rows)


def own_tokens(folder, symbols):
    (folder / "tokens.txt").write_text("\n".join(symbols), encoding="utf-8")
    return f"--lang-dir {folder}"


def test_markup_is_reported_and_not_trained_on(tmp_path):
    tagged = ["<s> old oak </s>", "tall [noise] pine", "WET MOSS <PERIOD>", "{cough} dry [noise] fern"]
    task = task_of(write_manifests(tmp_path, tagged, tagged))
    assert targets(task) == targets(task, "dev") == sorted(PLAIN)
    assert "train: left out 6 tags of markup or noise: [noise] x2, " in "\n".join(task.notes)
    assert "tall noise pine" in targets(task_of(tmp_path, "--keep-markup 1"))


def test_turkish_keeps_its_two_letters_i_its_signs_and_its_apostrophes(tmp_path):
    write_manifests(tmp_path, ["ILIK IRMAK", "İKİ KIŞ", "hava -7 derece", "İzmir\u2018de yaz"])
    task = task_of(tmp_path, "--language tr")
    assert targets(task) == ["hava -7 derece", "iki kış", "izmir'de yaz", "ılık ırmak"]
    assert AsrRecord.from_dict(task.record).normalisation("ISI") == "ısı"
    assert any("--language tr" in note for note in task_of(tmp_path).notes)
    with pytest.raises(UserError, match="ISO 639"):
        task_of(tmp_path, "--language Turkish")


@pytest.mark.parametrize(
    ("symbols", "flags", "message"),
    [
        (["▁", *"абвгд"], "", r"cannot spell 87\.\d% .*'o'"),
        (LETTER_LIST, "--text-case upper", "--text-case"),
        (string.ascii_lowercase, "", "characters: the space"),
    ],
)
def test_tokens_that_do_not_fit_the_text_are_refused(tmp_path, symbols, flags, message):
    with pytest.raises(UserError, match=message):
        task_of(write_manifests(tmp_path, PLAIN), f"{own_tokens(tmp_path, symbols)} {flags}")


def test_a_rare_character_without_a_token_is_named(tmp_path):
    task = task_of(write_manifests(tmp_path, [*PLAIN, "café"]), own_tokens(tmp_path, LETTER_LIST))
    assert any(note.startswith("warning") and note.endswith("'é'") for note in task.notes)


def test_a_token_list_trains_and_impossible_dev_cuts_are_named_and_left_out(tmp_path):
    write_manifests(tmp_path, PLAIN, ["old oak", "far too long " * 40, "wet moss", "and this too " * 40])
    flags = own_tokens(tmp_path, LETTER_LIST)
    assert targets(task_of(tmp_path, flags)) == sorted(PLAIN)
    job = train("finetune", tmp_path, tmp_path / "exp", f"{flags} --num-updates 1")
    (dropped,) = [line for line in job.stderr.splitlines() if "dev: dropped 2 cuts" in line]
    assert "dev1" in dropped and "dev3" in dropped and np.isfinite(job.metrics[-1]["valid_loss"])
    assert load_checkpoint(job.folder / "finetune.pt").task["tokenizer"]["symbols"][:4] == ["<blk>", "<unk>", "▁", "a"]
