import copy
import math
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import zipssl
from tests.support import succeeding
from tests.tools.calls import output_of, refusal_of, result_of
from tests.train.kit import flags_for, label, make_corpus
from zipssl.checkpoint import load_checkpoint, save_checkpoint
from zipssl.cli import main
from zipssl.data.augmentation import make_inputs
from zipssl.pretrain.command import COMMAND as PRETRAIN
from zipssl.pretrain.model import PretrainModel
from zipssl.tools.diagnose.data import load_probe_data
from zipssl.tools.diagnose.loading import InspectedModel
from zipssl.tools.diagnose.sizes import expected_sizes

PRETRAINED, FINETUNED = "pretrain/pretrain.pt", "finetune/finetune.pt"
FRESH = "pretrain/checkpoints/update-000000000.pt"
LAYER = "encoder.stacks.1.layers.0"


def diagnose(*words, seconds=1):
    return result_of("diagnose", *words, "--duration", seconds)


def scale(tensor):
    tensor.mul_(100)


def spoil(tensor):
    tensor.view(-1)[-1] = math.nan


def edited(source, folder, module, edit):
    checkpoint = load_checkpoint(source)
    names = [name for name in checkpoint.model if f"{name}.".startswith(f"{module}.")]
    for name in names[:1] if edit is spoil else names:
        edit(checkpoint.model[name])
    save_checkpoint(folder / "edited.pt", checkpoint)
    return folder / "edited.pt"


def problems(result):
    return [finding for finding in result["findings"] if finding["level"] == "problem"]


@pytest.mark.parametrize("name", [FRESH, PRETRAINED, "finetune/checkpoints/update-000000000.pt", FINETUNED])
def test_a_healthy_checkpoint_raises_no_alarm(project, name):
    result = diagnose(project / name)
    assert result["healthy"] and not problems(result)
    assert result["data"]["why_stand_in"] is None and result["loss"] > 0
    assert result["data"]["source"] == f"the dev cuts in {project / 'manifests'}"
    assert not result["data"]["random_targets"] and not result["data"]["demo_speech"]
    for rows in (result["modules"], result["parts"]):
        assert sum(row["importance"] for row in rows) == pytest.approx(1)


def test_figures_equal_those_of_a_plain_backward_pass(project):
    inspected = InspectedModel(project / PRETRAINED)
    model = PretrainModel(inspected.config, 4)
    model.load_state_dict(load_checkpoint(project / PRETRAINED).model)
    model.encoder.fast_path = False
    outputs = []
    model.encoder.frontend.projection.register_forward_hook(lambda *call: outputs.append(call[2].detach().flatten()))
    utterances = load_probe_data(inspected, 5, None, None).utterances
    sums = [model(each | {"inputs": make_inputs(each, inspected.config.input_spec)}, None) for each in utterances]
    loss = sum(each["loss"] for each in sums) / sum(each["frames"] for each in sums)
    loss.backward()

    result = diagnose(project / PRETRAINED, seconds=5)
    rows, products = {row["name"]: row for row in result["modules"]}, {}
    for name, row in rows.items():
        own = [weight for key, weight in model.named_parameters() if f"{key}.".startswith(f"{name}.")]
        if own:
            weights = torch.cat([weight.detach().flatten() for weight in own])
            gradients = torch.cat([weight.grad.flatten() for weight in own])
            products[name] = float(weights.abs().mean() * gradients.abs().mean()) * len(weights)
            assert row["weights"]["rms"] == pytest.approx(float(weights.square().mean().sqrt()), rel=1e-4)
            assert row["gradients"]["abs_max"] == pytest.approx(float(gradients.abs().max()), rel=1e-3)
    assert len(sums) > 1 and result["loss"] == pytest.approx(loss.item(), rel=1e-5)
    for name, product in products.items():
        assert rows[name]["importance"] == pytest.approx(product / sum(products.values()), rel=1e-3)
    activations = rows["encoder.frontend.projection"]["activations"]
    assert activations["rms"] == pytest.approx(float(torch.cat(outputs).square().mean().sqrt()), rel=1e-4)


@pytest.mark.parametrize("name", [FRESH, PRETRAINED, FINETUNED])
def test_each_kind_of_module_is_the_oddest_once_scaled(project, name):
    inspected = InspectedModel(project / name)
    # Downsampling's logits start at 0 and stay near it, so that scaling them changes nothing.
    kinds = {re.sub(r"\d", "", module): module for module in inspected.modules if "downsample" not in module}
    for module in kinds.values():
        scaled = {key: 100 * inspected.weights[key] for key in inspected.modules[module]}
        changed = copy.copy(inspected)
        changed.weights = inspected.weights | scaled
        sizes = expected_sizes(changed)
        oddest = max(sizes, key=lambda key: sizes[key].oddness)
        assert oddest in scaled and sizes[oddest].factor > 30, module


@pytest.mark.parametrize(
    ("name", "module"),
    [
        (FRESH, f"{LAYER}.self_attn_weights.linear_pos"),
        (PRETRAINED, "encoder.mask_emb"),
        (PRETRAINED, "final_proj"),
        (PRETRAINED, f"{LAYER}.norm"),
        (PRETRAINED, f"{LAYER}.feed_forward2"),
        (PRETRAINED, LAYER),
        (PRETRAINED, "encoder.stacks.1"),
        (PRETRAINED, "encoder.frontend"),
        (FINETUNED, f"{LAYER}.norm"),
        (FINETUNED, "ctc.output"),
        (FINETUNED, "transducer.decoder.embedding"),
        (FINETUNED, "attention.layers.0.cross_attention"),
    ],
)
def test_a_scaled_module_is_ranked_first_and_named(project, tmp_path, name, module):
    result = diagnose(edited(project / name, tmp_path, module, scale))
    assert result["modules"][0]["name"] == result["findings"][0]["module"] == module
    assert not result["healthy"]


@pytest.mark.parametrize("edit", [scale, lambda tensor: tensor.div_(100)])
def test_resizing_the_module_shows_that_the_fault_is_there(project, tmp_path, edit):
    result = diagnose(edited(project / PRETRAINED, tmp_path, "encoder.frontend.projection.weight", edit), seconds=10)
    first = result["modules"][0]
    assert first["name"] == "encoder.frontend.projection" and first["loss_if_resized"] < 0.9 * result["loss"]
    assert "the fault is here" in problems(result)[0]["text"]


def test_a_size_that_the_model_needs_is_no_problem(project, tmp_path):
    """Two linear maps in a row: the model is exactly the healthy one."""
    path = edited(project / PRETRAINED, tmp_path, "encoder.frontend.scale", lambda tensor: tensor.div_(50))
    path = edited(path, tmp_path, "encoder.frontend.projection.weight", lambda tensor: tensor.mul_(50))
    result = diagnose(path, seconds=10)
    assert result["healthy"] and result["modules"][0]["size_factor"] > 30


@pytest.mark.parametrize(
    ("name", "module"),
    [
        (FRESH, "encoder.stacks.1.downsample"),
        (PRETRAINED, "encoder.frontend.scale"),
        (PRETRAINED, f"{LAYER}.conv_module1.depthwise_conv"),
        (FINETUNED, "transducer.simple_am_proj"),
    ],
)
def test_one_nan_is_ranked_first_and_the_rest_is_still_measured(project, tmp_path, name, module):
    first, *rest = diagnose(edited(project / name, tmp_path, module, spoil))["modules"]
    assert first["name"] == module and first["weights"]["non_finite"] == 1
    assert all(row["importance"] is not None and not row["gradients"]["non_finite"] for row in rest)


@pytest.mark.parametrize(
    ("edit", "words"), [(lambda tensor: tensor.fill_(math.nan), "NaN"), (torch.Tensor.zero_, "all 0"), (scale, "times")]
)
def test_a_model_that_is_broken_throughout_gets_a_short_answer(project, tmp_path, edit, words):
    path = edited(project / FINETUNED, tmp_path, "encoder", edit)
    findings = output_of("diagnose", path, "--duration", 1).partition("Findings\n")[2]
    assert findings.startswith("  PROBLEM") and words in findings and findings.count("PROBLEM") <= 5


def test_a_run_that_blew_up_is_blamed_on_its_rate(project, tmp_path):
    flags = "--batch-duration 2 --regularisers 0 --base-lr 50 --num-updates 24 --auto-recover 0 --save-every-n 4"
    advice = refusal_of("pretrain", *flags_for("pretrain", project / "manifests", tmp_path, flags))
    result = diagnose(re.search(r"`zipssl diagnose (\S+)`", advice)[1])
    assert "learning rate is too high" in result["findings"][0]["text"] and not result["healthy"]


def test_a_long_run_that_learnt_nothing_is_a_problem(project, tmp_path):
    save_checkpoint(tmp_path / "late.pt", replace(load_checkpoint(project / FRESH), update=50_000))
    [problem] = problems(diagnose(tmp_path / "late.pt", seconds=10))
    assert "guessing" in problem["text"]


def test_two_checkpoints_rank_what_changed_most(project, tmp_path):
    module = f"{LAYER}.self_attn1.in_proj"
    result = diagnose(project / FRESH, edited(project / PRETRAINED, tmp_path, module, scale))
    changes = [row["change"] for row in result["modules"]]
    assert result["modules"][0]["name"] == module and changes == sorted(changes, reverse=True)
    assert result["modules"][0]["size_ratio"] == pytest.approx(100, rel=0.5)

    for module, edit in (("encoder.stacks.1.downsample", scale), (LAYER, scale), (f"{LAYER}.bypass", spoil)):
        other = edited(project / PRETRAINED, tmp_path, module, edit)
        text = output_of("diagnose", project / PRETRAINED, other, "--duration", 1)
        assert f"- {module} changed most" in text


def test_stages_are_compared_on_what_they_share(project):
    result = diagnose(project / PRETRAINED, project / FINETUNED)
    assert result["healthy"] and result["other"]["stage"] == "finetune" and result["median_change"] > 0
    assert (result["modules"][-1]["name"], result["modules"][-1]["change"]) == ("final_proj", None)
    assert "has the same weights in both" in output_of("diagnose", *2 * [project / FRESH], "--duration", 1)


def test_a_moved_run_finds_the_data_that_moved_with_it(project, copied):
    for name in (PRETRAINED, FINETUNED):
        result = diagnose(copied / name)
        assert str(copied / "manifests") in result["data"]["source"]
        assert result["loss"] == diagnose(project / name)["loss"]


def test_without_its_data_it_says_what_stood_in(project, copied, tmp_path):
    shutil.rmtree(copied / "manifests/labels")
    result = diagnose(copied / PRETRAINED)
    assert result["healthy"] and result["loss"] is None and "no labels" in result["data"]["why_stand_in"]
    assert result["data"]["random_targets"] and not result["data"]["demo_speech"]
    assert diagnose(copied / PRETRAINED, "--label-dir", project / "manifests/labels")["loss"] > 0

    for name in (PRETRAINED, FINETUNED):
        checkpoint, path = (
            load_checkpoint(edited(project / name, tmp_path, f"{LAYER}.bypass", scale)),
            tmp_path / "a.pt",
        )
        save_checkpoint(path, replace(checkpoint, settings=checkpoint.settings | {"manifest_dir": "gone"}))
        done = succeeding(main, "diagnose", path, "--duration", 1, "--json")
        result = done.result
        assert result["data"]["demo_speech"] and "is run on the demo's synthetic speech" in done.messages
        assert result["modules"][0]["name"] == f"{LAYER}.bypass" and result["modules"][0]["importance"] > 0
        assert any("synthetic speech" in finding["text"] for finding in result["findings"])
        assert diagnose(path, "--manifest-dir", project / "manifests")["loss"] > 0
    assert any("synthetic speech" in finding["text"] for finding in diagnose(path, path)["findings"])


def test_the_train_cuts_serve_if_the_dev_audio_is_gone_but_the_demo_never_replaces_given_cuts(tmp_path, project):
    manifests = make_corpus(tmp_path, num_train=3, num_dev=1)
    shutil.rmtree(tmp_path / "dev")
    result = diagnose(project / FINETUNED, "--manifest-dir", manifests)
    assert result["data"]["source"] == f"the train cuts in {manifests}" and result["loss"] > 0
    shutil.rmtree(tmp_path / "train")
    assert "audio can be read" in refusal_of("diagnose", project / FINETUNED, "--manifest-dir", manifests)


def test_a_users_own_task_has_its_encoder_run_and_its_head_read(project, own_task, tmp_path):
    path = own_task / "first-note.pt"
    result, weights = diagnose(path), load_checkpoint(path).model
    assert result["healthy"] and result["stage"] == "first-note" and not result["data"]["demo_speech"]
    assert "Its head was not run" in result["findings"][0]["text"] and result["loss"] is None
    parts = {row["name"]: row for row in result["parts"]}
    head = torch.cat([tensor.flatten() for name, tensor in weights.items() if name.startswith("head.")])
    assert parts["head"]["weights"]["rms"] == pytest.approx(float(head.square().mean().sqrt()))
    assert parts.pop("head")["importance"] is None and all(name.startswith("encoder.") for name in parts)
    assert result["parameters"] == len(head) + sum(each.numel() for each in zipssl.load_encoder(path).parameters())
    for module, edit in ((LAYER, scale), ("head.1", spoil)):
        assert problems(diagnose(edited(path, tmp_path, module, edit)))[0]["module"] == module
    assert diagnose(path, edited(path, tmp_path, "head.1", scale))["modules"][0]["name"] == "head.1"
    assert diagnose(project / PRETRAINED, path)["median_change"] is not None


def test_the_waveform_front_end(project, tmp_path):
    flags = "--frontend waveform --model tiny --encoder-dim 16 --batch-duration 1 --num-updates 1"
    PRETRAIN.main(flags_for("pretrain", project / "manifests", tmp_path / "run", flags))
    assert diagnose(tmp_path / "run/pretrain.pt")["healthy"]
    result = diagnose(edited(tmp_path / "run/pretrain.pt", tmp_path, "encoder.frontend.convs.0", scale))
    assert result["modules"][0]["name"] == "encoder.frontend.convs.0"
    assert "different sizes" in refusal_of("diagnose", project / PRETRAINED, tmp_path / "run/pretrain.pt")


def test_a_k2ssl_checkpoint(shared, tmp_path):
    with np.load(shared / "method/vectors/zipformer_ssl.npz") as arrays:
        state = {key.removeprefix("sd/"): torch.from_numpy(arrays[key]) for key in arrays if key.startswith("sd/")}
    spoil(state["final_proj.weight"])
    torch.save({"model": state}, tmp_path / "epoch-1.pt")
    result = diagnose(tmp_path / "epoch-1.pt")
    assert result["stage"] == "k2ssl" and result["modules"][0]["name"] == "final_proj"
    assert result["modules"][1]["gradients"]["rms"] > 0


def test_bad_input_is_refused(project, copied, tmp_path):
    checkpoint = project / PRETRAINED
    assert "no checkpoint" in refusal_of("diagnose", checkpoint, tmp_path / "absent.pt")
    assert "not a checkpoint" in refusal_of("diagnose", project / "pretrain/config.json")
    assert "no dev or train cuts" in refusal_of("diagnose", checkpoint, "--manifest-dir", tmp_path)
    label(copied / "manifests", lambda corpus, row: [0] * (corpus.num_samples[row] // 320), 4, name="others")
    assert "another codebook" in refusal_of("diagnose", checkpoint, "--label-dir", copied / "manifests/others")
    saved = load_checkpoint(checkpoint)
    without_bias = {name: tensor for name, tensor in saved.model.items() if name != "final_proj.bias"}
    for part in (replace(saved, model=without_bias), replace(saved, task={})):
        save_checkpoint(tmp_path / "part.pt", part)
        assert "does not hold the model" in refusal_of("diagnose", tmp_path / "part.pt")
