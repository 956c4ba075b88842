"""`--causal 1` through the training commands."""

import pytest
import torch

import zipssl
from tests.train.kit import train

CAUSAL = "--causal 1 --chunk-size 4,16,-1 --left-context-frames 8,-1"
SHORT = "--batch-duration 8 --num-updates 3"


def test_causal_pretraining_repeats_exactly_and_fine_tuning_stays_causal(tunes, tmp_path):
    first, again = (train("pretrain", tunes, tmp_path / name, f"{SHORT} {CAUSAL}") for name in "ab")
    assert torch.equal(first.weights(), again.weights())
    assert "validated on chunks of 80 ms with 0.16 s of the past" in first.stderr
    tuned = train("finetune", tunes, tmp_path / "tuned", f"{SHORT} --init {first.folder / 'pretrain.pt'}")
    assert zipssl.load_recognizer(tuned.folder / "finetune.pt", chunk_size=4).chunking == (4, 8)


def test_fine_tuning_starts_from_the_very_function_of_a_non_causal_encoder(tunes, tmp_path):
    start = train("pretrain", tunes, tmp_path / "pretrained", SHORT).folder / "pretrain.pt"
    flags = f"{SHORT} {CAUSAL} --init {start} --freeze-encoder-updates 3 --output-rate 50"
    tuned = train("finetune", tunes, tmp_path / "tuned", flags).folder / "finetune.pt"
    audio = 0.1 * torch.randn(16000, generator=torch.Generator().manual_seed(0))
    before, after = (zipssl.load_encoder(path)(audio)[0].detach() for path in (start, tuned))
    assert after.numpy() == pytest.approx(before.numpy(), abs=1e-5)
    assert zipssl.load_recognizer(tuned).stream().finish() == []
