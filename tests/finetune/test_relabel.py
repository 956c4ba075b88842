"""`--relabel`: a moving average of the model writes the text of the model-labelled cuts."""

import gzip
import json
import shutil

import pytest
import torch

from finetune.train import COMMAND
from tests.finetune import tones
from tests.support import refusal, run_json, succeeding
from tests.train.kit import QUIET, read_lines, relative_error, weights_of


@pytest.fixture
def words(tmp_path, texts, checkpoint):
    """Its model-labelled text is all wrong. `true` is the same corpus with the right text, as real transcripts."""
    texts = [" ".join(texts[first : first + 4]) for first in range(10)]  # too long to be joined
    tones.write_manifests(tmp_path / "true", train=list(zip(texts, texts, strict=True)), dev=[("ab", "ab")])
    shutil.copytree(tmp_path / "true", tmp_path / "wrong")
    path = tmp_path / "wrong/cuts_train.jsonl.gz"
    cuts = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    for cut in cuts[::2]:
        cut["supervisions"][0] |= {"text": "c", "custom": {"model_labelled": "someone"}}
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, cuts)).encode()))
    flags = f"{QUIET} --init {checkpoint} --keep-heads 1 --regularisers 0 --batch-duration 8 --num-updates 4"
    return lambda data, out, *more: [
        *flags.split(),
        "--manifest-dir",
        tmp_path / data,
        "--exp-dir",
        tmp_path / out,
        *more,
    ]


def test_a_teacher_that_hears_right_gives_the_run_of_the_true_transcripts(words, tmp_path):
    flags = ["--speed-perturb", 0, "--mask-prob", 0.5, "--spectral-jitter", 3, "--max-dropped-share", 1]
    for data, out, relabels in [("true", "a", 0), ("wrong", "b", 1), ("wrong", "c", 0)]:
        succeeding(COMMAND.main, *words(data, out, *flags, "--relabel", relabels))
    true, relabelled, wrong = ([line["loss"] for line in read_lines(tmp_path / out / "metrics.jsonl")] for out in "abc")
    assert relabelled == pytest.approx(true, rel=1e-4) and wrong != pytest.approx(true, rel=0.1)


def test_the_teacher_trails_the_model_and_survives_a_resume_and_a_second_rank(words, tmp_path):
    flags = ["--relabel", 1, "--save-every-n", 1, "--keep-last-k", 9]
    succeeding(COMMAND.main, *words("wrong", "whole", *flags))
    paths = sorted((tmp_path / "whole/checkpoints").glob("*.pt"))
    saved = [torch.load(path, weights_only=True) for path in paths]
    teachers = [each["training"]["teacher"] for each in saved]
    first, stepped = (weights_of(path) for path in paths[:2])
    moved, step = (float(each.norm()) for each in (teachers[1] - teachers[0], stepped - first))
    assert moved == pytest.approx(step * (1 - 0.5**0.002), rel=0.02)

    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for path in (
        tmp_path / "resumed/finetune.pt",
        *(tmp_path / "resumed/checkpoints" / each.name for each in paths[3:]),
    ):
        path.unlink()
    assert "--relabel (was" in refusal(COMMAND.main, *words("wrong", "resumed"))
    succeeding(COMMAND.main, *words("wrong", "resumed", *flags))
    again = torch.load(tmp_path / "resumed/checkpoints" / paths[-1].name, weights_only=True)
    assert torch.equal(again["training"]["teacher"], teachers[-1])

    run_json("finetune.train", *words("wrong", "two", *flags, "--world-size", 2), cwd=tmp_path)
    assert relative_error(*(weights_of(tmp_path / out / "finetune.pt") for out in ("two", "whole"))) < 1e-3


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("true", [], "no model-labelled cut"),
        ("wrong", ["--keep-heads", 0], "needs a trained CTC head"),
        ("wrong", ["--use-ctc", 0], "needs a trained CTC head"),
    ],
)
def test_it_is_refused_where_it_could_do_nothing(words, data, flags, message):
    assert message in refusal(COMMAND.main, *words(data, "out", "--relabel", 1, *flags))
