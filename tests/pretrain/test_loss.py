"""The pretraining loss, through the model's real forward pass, against stored results of the authors' code."""

import pytest
import torch

from tests.reference import stored
from zipssl.models.pretrained import read_encoder
from zipssl.models.zipformer.k2ssl import split_state
from zipssl.pretrain.model import PretrainModel


def under_our_names(tensors):
    encoder, heads = split_state(tensors)
    return {f"encoder.{name}": tensor for name, tensor in encoder.items()} | heads


def load_model(weights, folder):
    torch.save({"model": weights, "feature_grad_mult": 0.1}, folder / "k2ssl.pt")
    model = PretrainModel(read_encoder(folder / "k2ssl.pt").config, len(weights["final_proj.bias"]))
    model.load_state_dict(under_our_names(weights))
    return model


def scoring(is_scored, labels, weights):
    return {"scored": is_scored.flatten().nonzero()[:, 0], "labels": labels[is_scored], "weights": weights[is_scored]}


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("unmasked_weight", [0.0, 0.5])
def test_the_loss_and_its_gradients_are_k2ssls(unmasked_weight, fast, device, tmp_path):
    """The reference took each utterance alone. Ours takes them in one batch, with noise as padding."""
    arrays = stored.load("k2ssl", device)
    weights = {name: tensor for name, tensor in arrays["weights/"].items() if "downsample_output" not in name}
    model = load_model(weights, tmp_path).to(device)
    model.encoder.fast_path = fast

    batch = {name: arrays[f"loss/{name}"] for name in ("inputs", "input_lengths", "frame_mask", "channel_mask")}
    batch["inputs"][1, batch["input_lengths"][1] :].normal_()
    mask = batch["frame_mask"]
    is_valid = torch.arange(mask.shape[1], device=device) < arrays["encoder/lengths"][:, None]
    is_scored = is_valid if unmasked_weight else mask
    sums = model(batch | scoring(is_scored, arrays["loss/labels"], torch.where(mask, 1.0, unmasked_weight)), None)
    sums["loss"].backward()

    found = [sums[name].item() for name in ("loss", "masked_loss", "correct")]
    assert found == pytest.approx(arrays[f"loss/{unmasked_weight}/sums"].tolist(), rel=1e-5)
    assert sums["frames"] == mask.sum()
    stored.assert_same_gradients(model, under_our_names(arrays[f"loss/{unmasked_weight}/grads/"]))


@pytest.mark.parametrize("fast", [False, True])
def test_the_loss_is_that_of_icefalls_own_model(vectors, fast, device, tmp_path):
    arrays = vectors("zipformer_ssl", device)
    weights = {key.removeprefix("sd/"): tensor for key, tensor in arrays.items() if key.startswith("sd/")}
    model = load_model(weights, tmp_path).to(device)
    model.encoder.fast_path = fast
    wav, mask = arrays["wav"], arrays["loss/mask"].bool()
    batch = {"inputs": wav, "input_lengths": torch.full((len(wav),), wav.shape[1]), "frame_mask": mask}
    sums = model(batch | scoring(mask, arrays["loss/labels"].long(), mask.float()), None)

    assert sums["masked_loss"].item() == pytest.approx(arrays["loss/ce_masked"].item(), rel=1e-5)
    # icefall averages the feature penalty over the batch, and we weight each utterance's by its own masked frames.
    penalties = arrays["conv_out"].square().mean(dim=(1, 2))
    assert (10 * mask.sum() * penalties.mean()).item() == pytest.approx(arrays["loss/feature_penalty"].item(), rel=1e-5)
    expected = arrays["loss/ce_masked"] + 10 * (mask.sum(dim=1) * penalties).sum()
    assert sums["loss"].item() == pytest.approx(expected.item(), rel=1e-5)
