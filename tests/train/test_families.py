"""The commands with the Zapformer, and with Rubik. The other tests of the commands have a Zipformer and ScaledAdam."""

import logging
import signal

import numpy as np
import pytest
import torch

import zipssl
from scripts.benchmarks.counting.updates import UpdateCounter
from tests.tools.calls import refusal_of, result_of
from tests.train import kit
from tests.train.kit import QUIET, SIZES, relative_error, train
from zipssl.compiling import compiled
from zipssl.pretrain.presets import PRESETS

FAMILY_SIZES = {
    "zipformer": SIZES,
    "zapformer": SIZES.replace("--encoder-unmasked-dim 12", "--encoder zapformer --residual-dim 16"),
}
HEADS = "--use-ctc 1 --use-transducer 1 --use-attention-decoder 1 --attention-decoder-num-layers 1"
DEV_CUTS = "data/manifests/cuts_dev.jsonl.gz"
UNAUGMENTED = "--speed-perturb 0 --mask-prob 0 --spectral-jitter 0"


@pytest.fixture(params=FAMILY_SIZES)
def family(request, monkeypatch):
    monkeypatch.setattr(kit, "SIZES", FAMILY_SIZES[request.param])
    return request.param


only_zapformer = pytest.mark.parametrize("family", ["zapformer"], indirect=True)


def column(job, name):
    return [line[name] for line in job.metrics]


def command(words):
    return result_of(*words.split())


def test_every_command_works(family, tmp_path, monkeypatch):
    kit.make_corpus(tmp_path / "data", notes=(6, 14), note_frames=8)
    monkeypatch.chdir(tmp_path)
    short = f"{QUIET} --optimizer rubik --batch-duration 12 --base-lr 0.1 --num-updates"
    pretrain = f"{kit.SIZES} {short} 60 --mask-length 2"
    plan = command(f"plan {pretrain}")
    assert family in plan["notes"][0] and plan["optimizer"] == "rubik" and "rate" not in plan["warmup_updates"]
    pretrained = command(f"pretrain {pretrain}")
    assert pretrained["valid_masked_accuracy"] > pretrained["valid_commonest_accuracy"] + 0.2
    assert zipssl.load_encoder("pretrain.pt")(torch.zeros(16000))[0].shape[:2] == (1, 50)
    assert command("kmeans --teacher pretrain.pt --layer 1 --num-clusters 8 --label-dir second")["clusters_used"] == 8

    other = "zipformer" if family == "zapformer" else "zapformer"
    assert f"has --encoder {family}" in refusal_of("pretrain", *pretrain.split(), "--encoder", other)
    assert f"has --encoder {family}" in refusal_of("finetune", "--init", "pretrain.pt", "--encoder", other)
    command(f"finetune {short} 100 --init pretrain.pt {HEADS} --ctc-loss-scale 1 {UNAUGMENTED}")
    assert command("decode --checkpoint finetune.pt --head ctc")["cer"] < 50
    assert command("diagnose pretrain.pt")["healthy"] and command("diagnose finetune.pt")["healthy"]
    assert command("report exp/pretrain exp/finetune")["unreadable"] == []
    if family == "zapformer":
        assert "--causal 1" in refusal_of("finetune", "--init", "pretrain.pt", "--causal", "1", "--exp-dir", "other")
        monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])  # or torch writes out every graph
        trials = command(f"export --checkpoint finetune.pt --out onnx --cuts {DEV_CUTS}")["sherpa_onnx"]
        assert all(trials[head]["fp32"]["same_text"] == 5 for head in ("ctc", "transducer"))
        assert trials["ctc"]["fp32"]["cer"] < 50


def test_equal_layouts_give_equal_runs_and_a_killed_run_ends_with_the_same_bits(family, tunes, tmp_path):
    flags = "--optimizer rubik --max-duration 5 --num-updates 8 --save-every-n 3"
    whole = train("pretrain", tunes, tmp_path / "one", f"{flags} --accum-grad 2", spy=())
    ranks = train("pretrain", tunes, tmp_path / "two", f"{flags} --accum-grad 1 --world-size 2", spy=())
    assert relative_error(ranks.gradient(), whole.gradient()) < 1e-5
    assert column(ranks, "loss") == pytest.approx(column(whole, "loss"), abs=1e-4)
    flags += " --accum-grad 2"
    train("pretrain", tunes, tmp_path / "killed", flags, -signal.SIGKILL, signal_at=(5, signal.SIGKILL))
    assert torch.equal(train("pretrain", tunes, tmp_path / "killed", flags).weights(), whole.weights())


@only_zapformer
def test_no_layout_or_path_changes_a_zapformers_run_even_with_its_regularisers(family, tunes, tmp_path):
    whole, *others = (
        train("pretrain", tunes, tmp_path / str(index), f"--batch-duration 24 --num-updates 4 {flags}", uncompiled=())
        for index, flags in enumerate(["", "--max-duration 6", "--compile 1 --max-duration 12", "--regularisers 0"])
    )
    split, fast, unregularised = (relative_error(other.weights(), whole.weights()) for other in others)
    assert others[1].result["path"] == "compiled" and max(split, fast) < 1e-4 < 1e-3 < unregularised


@only_zapformer
def test_the_guards_name_the_module_and_roll_back(family, tunes, tmp_path):
    flags = "--optimizer rubik --batch-duration 10 --num-updates 24 --save-every-n 4 --base-lr 0.02"
    job = train("finetune", tunes, tmp_path / "run", flags, not_finite=(range(14, 99), 0))
    assert "encoder.stacks.1" in job.events("skipped_update")[0]["text"]
    assert (job.result["rollbacks"], job.result["base_lr"]) == (1, 0.01) and job.weights().isfinite().all()


def test_an_update_with_rubik_waits_for_the_device_once(family, tunes, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    compiled.cache_clear()
    tallies = UpdateCounter().count("pretrain", tunes, f"{kit.SIZES} --optimizer rubik --batch-duration 30", [4000] * 2)
    compiled.cache_clear()
    assert [tally.syncs for tally in tallies] == [1, 1]


def test_a_run_switches_to_rubik_whose_rate_then_ends_with_the_run_however_long(tunes, tmp_path):
    flags, folder = "--batch-duration 12 --num-updates", tmp_path / "run"
    train("pretrain", tunes, folder, f"{flags} 70", signal_at=(15, signal.SIGTERM))
    job = train("pretrain", tunes, folder, f"{flags} 70 --optimizer rubik --base-lr 0.2")
    losses, rates = column(job, "loss"), column(job, "lr")
    assert rates[15] < 0.2 * max(rates[15:]) and rates[-1] == pytest.approx(0.2 / 40, rel=0.2)
    assert np.mean(losses[-10:]) < np.mean(losses[15:25]) < np.mean(losses[:5])
    longer = train("pretrain", tunes, folder, f"{flags} 140")  # which keeps its optimiser unasked
    rates = column(longer, "lr")
    assert "spans the longer run" in longer.stderr and rates[70] < rates[69] < 0.25 * max(rates[70:])
    assert rates[-1] == pytest.approx(0.2 / 40, rel=0.2)


@pytest.mark.parametrize(("model", "rate"), [("tiny", 0.075), ("base", 0.0225)])
def test_rubiks_default_rate_follows_the_size(model, rate):
    defaults = PRESETS[model].schedule_defaults(corpus_hours=1, epoch_s=3600)
    assert defaults.lr_for(defaults.batch_s, "rubik") == rate


def test_rubik_does_not_shrink_the_weights_of_init(tunes, tmp_path):
    train("pretrain", tunes, tmp_path / "first", "--batch-duration 12 --num-updates 1")
    saved, name = torch.load(path := tmp_path / "first" / "pretrain.pt"), "encoder.mask_emb"
    saved["model"][name].fill_(3.0)
    torch.save(saved, path)
    flags = f"--init {path} --optimizer rubik --base-lr 0.02 --batch-duration 12 --num-updates 2"
    train("pretrain", tunes, tmp_path / "second", flags)
    state = torch.load(max((tmp_path / "second").rglob("update-*.pt")))["training"]["optimizer_states"]["encoder"]
    assert state["sizes"].max() == pytest.approx(3, rel=0.01)
