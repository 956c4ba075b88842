"""A family and a front end that zipssl has never seen, at another frame rate, go through every stage."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import zipssl
from tests.data.test_datasets import everything, pretraining
from tests.support import succeeding
from tests.train.kit import QUIET, label, make_corpus
from zipssl.audio.input_spec import InputSpec
from zipssl.cli import main
from zipssl.models import presets, registry
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import Encoder
from zipssl.models.frontends import FRONTENDS
from zipssl.models.frontends.base import EncoderOutput, Frontend


class FourFrames(Frontend):
    spec = InputSpec(takes_fbank=True, hop_samples=640, window_samples=880)

    def __init__(self, config, output_dim):
        super().__init__(config, output_dim)
        self.linear = nn.Linear(self.spec.frame_width, output_dim)

    def forward(self, inputs, lengths, fast):
        frames = inputs[:, : inputs.shape[1] // 4 * 4].reshape(len(inputs), -1, self.spec.frame_width)
        return EncoderOutput(self.linear((frames + 4) / 3), lengths // 4, None)


@dataclass(frozen=True)
class RecurrentConfig(EncoderConfig):
    family = "recurrent"
    input_dim = output_dim = 24
    num_layers = 1

    def layer_dim(self, layer):
        return 24

    def layer_flops_per_frame(self):
        return 12 * 24**2


class Recurrent(Encoder):
    def __init__(self, config):
        super().__init__(config)
        self.gru = nn.GRU(24, 24, batch_first=True)

    def encode(self, x, lengths, apply_masks, regularisation, layer):
        # The gain lets the heads become confident in few updates, since ScaledAdam grows their weights slowly.
        x, step = x if layer == 0 else 5 * self.gru(apply_masks(x))[0], self.config.output_downsampling_factor
        return (x, lengths) if layer is not None else (x[:, ::step], (lengths + step - 1) // step)


@pytest.fixture
def recurrent(monkeypatch):
    monkeypatch.setitem(FRONTENDS, "four", FourFrames)
    monkeypatch.setattr(Recurrent, "presets", dict.fromkeys(["tiny", "base"], RecurrentConfig("four")), raising=False)
    monkeypatch.setitem(registry.FAMILIES, "recurrent", Recurrent)
    monkeypatch.setattr(presets, "DEFAULT_FAMILY", "recurrent")


def test_every_stage_works(recurrent, tmp_path, monkeypatch):
    def command(words):
        return succeeding(main, *words.split(), "--json").result

    make_corpus(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    short = f"{QUIET} --batch-duration 12 --num-updates"
    pretrained = command(f"pretrain {short} 60 --mask-length 2 --pred-nomask-weight 0")
    assert pretrained["valid_masked_accuracy"] > pretrained["valid_commonest_accuracy"] + 0.2
    assert zipssl.load_encoder("pretrain.pt")(torch.zeros(16000))[0].shape == (1, 25, 24)
    assert command("kmeans --teacher pretrain.pt --num-clusters 8 --label-dir second")["rate_hz"] == 25
    assert command(f"pretrain {short} 2 --label-dir second --exp-dir again")["finished"]
    unaugmented = "--speed-perturb 0 --mask-prob 0 --mask-channel-prob 0 --spectral-jitter 0 --frequency-masks 0"
    command(f"finetune {short} 120 --init pretrain.pt --tokens bpe {unaugmented}")
    assert command("decode --checkpoint finetune.pt")["cer"] < 50
    assert command("diagnose finetune.pt")["modules"]


def test_labels_stay_aligned_at_a_rate_that_is_not_whole(tmp_path, monkeypatch):
    manifests = make_corpus(tmp_path, 1, 1, notes=(30, 31))
    label(manifests, lambda corpus, row: np.arange(corpus.num_samples[row] // 320), 1000)
    monkeypatch.setattr(FRONTENDS["fbank"], "spec", InputSpec(takes_fbank=True, hop_samples=1280, window_samples=1520))
    task = pretraining(manifests, "--pred-nomask-weight 1 --spectral-jitter 0")
    labels = task.datasets["train"].load(everything(task)).arrays["labels"]
    assert len(labels) > 25 and set(np.diff(labels)) == {4}
