"""Fine-tuning validates on the error rates that `decode` would give, and keeps the best by them."""

import pytest
import torch

from finetune import decode, train
from tests.finetune import tones
from tests.train.kit import QUIET, read_lines
from zipssl.train import loop


@pytest.fixture(scope="module")
def manifests(tmp_path_factory, texts):
    dev = [(text, text + " zab" * (index % 2)) for index, text in enumerate(texts[:6])]  # No token spells z.
    return tones.write_manifests(tmp_path_factory.mktemp("valid") / "m", train=zip(texts, texts, strict=True), dev=dev)


@pytest.mark.parametrize("head", ["ctc", "transducer", "attention-decoder"])
def test_validation_gives_the_rates_of_decode(checkpoint, manifests, tmp_path, result_of, head):
    flags = f"{QUIET} --init {checkpoint} --num-updates 2 --batch-duration 4 --use-ctc {int(head == 'ctc')}"
    flags += f" --use-{head} 1 --attention-decoder-num-layers 1"
    trained = result_of(train.COMMAND, "--manifest-dir", manifests, "--exp-dir", tmp_path, *flags.split())
    scores = result_of(decode.COMMAND, "--manifest-dir", manifests, "--checkpoint", trained["checkpoint"])
    assert (trained["valid_wer"], trained["valid_cer"]) == pytest.approx((scores["wer"], scores["cer"]))
    assert 10 < scores["cer"] < 90
    assert not any("wer" in line for line in read_lines(tmp_path / "metrics.jsonl"))


def test_the_best_has_the_fewest_errors_whatever_its_loss(checkpoint, manifests, tmp_path, result_of, monkeypatch):
    figures = iter([(1.0, 50, 20), (3.0, 40, 20), (2.0, 40, 20), (0.5, 41, 20), (0.5, 41, 20)])
    names = ("valid_loss", "valid_wer", "valid_cer")
    monkeypatch.setattr(loop.Trainer, "_validate", lambda _, **__: dict(zip(names, next(figures), strict=True)))
    flags = f"{QUIET} --init {checkpoint} --num-updates 4 --batch-duration 2 --valid-interval 1"
    result_of(train.COMMAND, "--manifest-dir", manifests, "--exp-dir", tmp_path, *flags.split())
    assert torch.load(tmp_path / "best-valid.pt")["update"] == 3
