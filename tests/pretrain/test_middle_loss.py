"""The second loss, against the encoder stopped at that layer."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from tests.pretrain.test_loss import scoring
from tests.support import refusal, succeeding
from tests.train.kit import QUIET, SIZES, make_corpus
from zipssl.cli import main
from zipssl.models.zipformer.config import PRESETS
from zipssl.pretrain.model import PretrainModel


@pytest.mark.parametrize(("fast", "recompute"), [(False, False), (True, False), (True, True)])
def test_the_loss_and_its_gradients_mix_those_of_two_layers(fast, recompute, device):
    torch.manual_seed(0)
    config = replace(PRESETS["tiny"], encoder_dim=(96, 112, 128), output_downsampling_factor=1)
    model = PretrainModel(config, 7, middle_loss_share=0.3).to(device)
    inputs, lengths = torch.randn(2, 54, 80, device=device) - 7, torch.tensor([54, 38])
    labels, mask = torch.randint(7, (2, 27), device=device), torch.rand(2, 27, device=device) < 0.5
    mask[1, 19:] = False

    def loss_at(layer, classifier):
        frames = model.encoder(inputs, lengths, frame_mask=mask, layer=layer).frames
        return functional.cross_entropy(classifier(frames[mask]) / 0.1, labels[mask], reduction="sum")

    model.encoder.fast_path = False
    final = loss_at(None, model.final_proj)
    wanted = 0.7 * final + 0.3 * loss_at(3, model.middle_proj)
    model.encoder.fast_path, model.encoder.activation_checkpointing = fast, recompute
    batch = {"inputs": inputs, "input_lengths": lengths, "frame_mask": mask} | scoring(mask, labels, mask.float())
    sums = model(batch, None)
    torch.testing.assert_close((sums["loss"], sums["masked_loss"]), (wanted, final), rtol=1e-4, atol=0)
    weights = [model.encoder.mask_emb, model.middle_proj.weight, model.final_proj.weight]
    torch.testing.assert_close(
        *(torch.autograd.grad(each, weights) for each in (sums["loss"], wanted)), rtol=0, atol=0.02
    )


def test_a_resume_may_change_its_share_but_not_drop_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_corpus(tmp_path, num_train=6, num_dev=2)
    succeeding(main, "prepare", "train", "--dev", "dev")
    succeeding(main, "kmeans", "--num-clusters", 4, "--num-workers", 0)
    words = ["pretrain", *f"{SIZES} {QUIET} --batch-duration 4 --num-updates".split()]
    succeeding(main, *words, 1)
    assert "Give --middle-loss-share 0.5" in refusal(main, *words, 2, "--middle-loss-share", 0)
    assert "--middle-loss-share 0.2 (was 0.5)" in succeeding(main, *words, 2, "--middle-loss-share", 0.2).messages
    other = ["pretrain", "--exp-dir", "other", "--encoder", "zapformer", "--middle-loss-share", 0.2]
    assert "needs a Zipformer" in refusal(main, *other)
