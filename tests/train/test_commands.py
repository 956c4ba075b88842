"""The training commands as a user meets them: the plan, icefall's flags, `--init`, and mistakes."""

import json
import os
import shlex
import signal
import subprocess

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from manifests.prepare import COMMAND as PREPARE
from tests.manifests.corpora import write_audio
from tests.support import ROOT, run_json, succeeding
from tests.train.kit import flags_for, make_corpus, train, wait_until, weights_of
from zipssl.cli import main

ICEFALL_PRETRAIN = """--world-size 8 --num-epochs 300 --start-epoch 1 --use-fp16 1 --full-libri 1 --max-duration 600
--accum-grad 1 --do-normalize 0 --mask-prob 0.8 --dropout-input 0.1 --dropout-features 0.1 --feature-grad-mult 0.1
--untie-final-proj 1 --num-encoder-layers 2,2,3,4,3,2 --feedforward-dim 512,768,1024,1536,1024,768 --base-lr 0.045
--encoder-dim 192,256,448,768,448,192 --encoder-unmasked-dim 192,192,256,256,256,192 --quadratic-duration 1024
--num-buckets 1000 --max-sample-size 1024000 --min-keep-size 32000 --warmup-batches 1000 --warmup-start 0.0
--lr-hours 10000 --enable-musan False --on-the-fly-feats=True --attention-decoder-loss-scale 0.8 --master-port 12354
--downsampling-factor 1,2,4,8,4,2 --num-heads 4,4,4,8,4,4 --cnn-module-kernel 31,31,15,15,15,31 --num-classes 504"""


@pytest.fixture
def plan(tunes, tmp_path, capsys):
    def run(flags):
        main(["plan", *flags.split(), "--manifest-dir", str(tunes), "--exp-dir", str(tmp_path / "run"), "--json"])
        output = capsys.readouterr()
        assert not (tmp_path / "run").exists()
        return json.loads(output.out) | {"stderr": output.err}

    return run


def test_icefalls_launch_line_gives_icefalls_batch_and_warns_of_what_is_ignored(plan):
    figures = plan(ICEFALL_PRETRAIN)
    assert (figures["batch_duration"], figures["base_lr"], figures["warmup_updates"]["rate"]) == (4800, 0.045, 1000)
    assert "--num-buckets is ignored" in figures["stderr"] and "--mask-prob" not in figures["stderr"]


def test_the_plan_follows_the_batch_and_never_the_ranks(plan):
    one, eight, small = (
        plan("--batch-duration 80"),
        plan("--batch-duration 80 --world-size 8"),
        plan("--batch-duration 10"),
    )
    for name in ("base_lr", "updates", "warmup_updates", "frames_per_update", "real_batch_duration"):
        assert one[name] == eight[name]
    assert small["base_lr"] < one["base_lr"] and not one["warnings"]
    assert plan("--use-transducer 1")["stage"] == plan("finetune")["stage"] == "finetune"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--num-updates 100 --warmup-batches 80", "covers 80% of the run"),
        ("--batch-duration 8 --world-size 8", "ranks will idle"),
        ("--model base --batch-duration 1800 --base-lr 0.045", "is high for a batch of 1800 s"),
        ("--max-duration 100 --world-size 4", "add --accum-grad 1 for icefall's meaning, a batch of 400 s"),
    ],
)
def test_the_plan_warns(plan, flags, words):
    figures = plan(flags)
    assert words in "\n".join(figures["warnings"] + figures["notes"])


def test_a_run_does_what_its_plan_said_and_logs_to_tensorboard(tunes, tmp_path):
    job = train("pretrain", tunes, tmp_path / "run", "--batch-duration 16 --num-epochs 4 --tensorboard 1", spy=())
    figures, frames = json.loads((job.folder / "config.json").read_text())["plan"], job.seen("train")
    assert figures["updates"] == pytest.approx(job.result["updates"], abs=1)
    assert figures["frames_per_update"] == pytest.approx(sum(line["frames"] for line in frames) / len(frames), rel=0.1)
    assert "effective batch: 16 s nominal, 14 s of audio" in job.stderr and "(commonest label" in job.stderr
    logged = EventAccumulator(str(job.folder / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in job.metrics])


def test_the_result_averages_the_last_weights_in_and_a_longer_run_says_what_changed(tunes, tmp_path):
    flags = "--batch-duration 6 --average-period 4 --save-every-n 4"
    job = train("pretrain", tunes, tmp_path / "run", f"{flags} --num-updates 7")
    early, last = (weights_of(job.folder / f"checkpoints/update-{update:09d}.pt") for update in (4, 7))
    torch.testing.assert_close(job.weights(), 0.1 * early + 0.9 * last)
    flags += " --num-updates 900 --mask-prob 0.3 --warmup-batches 0"
    longer = train("pretrain", tunes, job.folder, flags, signal_at=(8, signal.SIGTERM))
    for words in ("fixed for a shorter run", "--mask-prob 0.3 (was none)", "--warmup-batches is ignored"):
        assert words in longer.stderr


def test_init_brings_sizes_and_weights_and_the_encoder_is_held_at_first(tunes, tmp_path):
    source = train("pretrain", tunes, tmp_path / "pre", "--num-updates 3").result["checkpoint"]
    flags = f"--init {source} --num-updates 4 --freeze-encoder-updates 2 --save-every-n 1 --keep-last-k 9"
    job = train("finetune", tunes, tmp_path / "run", f"{flags} --batch-duration 100 --output-rate 25")
    assert "encoder.downsample_output.bias" in job.stderr.partition("new: ")[2]
    pretrained = {k: v for k, v in torch.load(source)["model"].items() if k.startswith("encoder.")}
    held, moved = (torch.load(job.folder / f"checkpoints/update-{u:09d}.pt")["model"] for u in (2, 4))
    assert all(torch.equal(held[name], tensor) for name, tensor in pretrained.items())
    assert not torch.equal(moved["encoder.mask_emb"], pretrained["encoder.mask_emb"])
    again = train("pretrain", tunes, tmp_path / "again", f"--init {source} --num-updates 1")
    assert torch.equal(weights_of(again.folder / "checkpoints/update-000000000.pt"), weights_of(source))


def test_the_plan_of_a_finished_run_says_so_and_still_describes_its_updates(tunes, tmp_path):
    words = ["plan", *flags_for("pretrain", tunes, tmp_path / "run", "--num-updates 3"), "--json"]
    before = succeeding(main, *words).result
    train("pretrain", tunes, tmp_path / "run", "--num-updates 3")
    after = succeeding(main, *words).result
    assert "has no update left" in after["notes"][-1] and after["estimated_seconds"] == 0
    assert before["estimate_basis"] == "trial" and before["estimated_seconds"] > 0
    assert (after["micro_batches_per_rank"], after["padding"]) == (before["micro_batches_per_rank"], before["padding"])


def test_prepare_warns_of_just_the_transcribed_cuts_that_finetuning_drops(tmp_path):
    for name, seconds in {"fitting": 120, "overlong": 121}.items():
        write_audio(tmp_path / f"corpus/{name}.wav", seconds)
        (tmp_path / f"corpus/{name}.txt").write_text("a long story")
    write_audio(tmp_path / "dev/short.wav", 1)
    manifests = ["--manifest-dir", tmp_path / "manifests"]
    warning = succeeding(main, "prepare", tmp_path / "corpus", "--dev", tmp_path / "dev", *manifests).messages
    assert "overlong" in warning and "fitting" not in warning and warning.count("training to drop it") == 1
    notes = succeeding(main, "plan", "finetune", *manifests, "--exp-dir", tmp_path / "run", "--json").result["notes"]
    assert "data: 1 cut (2.0 min)" in notes


def test_a_finished_run_that_has_moved_gives_its_new_path(tunes, tmp_path):
    train("pretrain", tunes, tmp_path / "old", "--num-updates 1").folder.rename(tmp_path / "new")
    again = train("pretrain", tunes, tmp_path / "new", "--num-updates 1")
    assert again.result["checkpoint"] == str(tmp_path / "new/pretrain.pt")


def test_a_resume_does_not_take_the_runs_own_file_for_its_init(tunes, tmp_path):
    train("pretrain", tunes, tmp_path / "exp/pretrain", "--num-updates 1")
    for updates in (1, 2):
        words = flags_for("finetune", tunes, "exp/finetune", f"--init best-valid.pt --num-updates {updates}")
        assert run_json("finetune.train", *words, cwd=tmp_path)["updates"] == updates


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_a_resume_keeps_the_defaults_that_it_started_with(tunes, tmp_path, stage):
    flags = "--num-updates 4 --batch-duration 6"
    whole = train(stage, tunes, tmp_path / "whole", flags)
    train(stage, tunes, tmp_path / "run", flags, signal_at=(2, signal.SIGTERM))
    assert torch.equal(train(stage, tunes, tmp_path / "run", flags, other_defaults=()).weights(), whole.weights())
    assert not torch.equal(train(stage, tunes, tmp_path / "new", flags, other_defaults=()).weights(), whole.weights())


def test_decoding_warns_of_cuts_that_were_trained_on_and_writes_a_named_file(tunes, tmp_path, capsys):
    model = train("finetune", tunes, tmp_path / "run", "--num-updates 1").result["checkpoint"]
    for split, warns in {"train": True, "dev": False}.items():
        main(["decode", "--checkpoint", model, "--cuts", str(tunes / f"cuts_{split}.jsonl.gz")])
        assert ("was trained on at least 24 of these 24" in capsys.readouterr().err) == warns
    audio = next(tunes.parent.glob("dev/*/*.wav"))
    main(["transcribe", "--checkpoint", model, "--format", "json", "--out", str(tmp_path / "said.json"), str(audio)])
    assert json.loads((tmp_path / "said.json").read_text())["audio"] == str(audio)


def test_a_misnamed_transcript_is_pointed_out(tmp_path, capsys):
    make_corpus(tmp_path, 3, 1)
    next(tmp_path.glob("train/*/train01.txt")).rename(tmp_path / "train/train-speaker1/train1.txt")
    PREPARE.main([tmp_path / "train", "--manifest-dir", tmp_path / "again"])
    assert "train1.txt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("pretrain --manifest-dir nowhere", "manifests.prepare"),
        ("pretrain --manifest-dir bare", "ssl.kmeans"),
        ("finetune --manifest-dir bare", "has a transcript"),
        ("finetune --init missing.pt", "there is no checkpoint at missing.pt"),
        ("finetune --init notes.txt", "not a checkpoint"),
        ("pretrain --world-size 8 --device cuda", "GPUs, one for each rank, and this host has"),
        ("pretrain --batch-duration 100 --accum-grad 2 --max-duration 30", "contradicts"),
        ("pretrain --max-duration auto --accum-grad 2", "depend on the hardware"),
        ("pretrain --num-epochs 1 --num-updates 1", "Give one of them"),
        ("pretrain --max-duraton 3", "Did you mean --max-duration?"),
        ("pretrain --base-lr -1", "must be above 0"),
        ("pretrain --encoder-dim 8,8,8,8", "one per entry"),
        ("pretrain --start-epoch 5", "has no checkpoint"),
        ("finetune --use-ctc maybe", "0 or 1"),
        ("transcribe finetune.pt talk.wav", "--checkpoint finetune.pt"),
        ("pretrian", "Did you mean `zipssl pretrain`?"),
        ("run audio --out exp --finetune-flags '--use-ctk 1'", "Did you mean --use-ctc?"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(tunes, tmp_path, monkeypatch, capsys, command, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/manifests").symlink_to(tunes)
    (tmp_path / "notes.txt").write_text("no weights here")
    if "bare" in command:
        make_corpus(tmp_path / "audio", 3, 1)
        for path in tmp_path.glob("audio/*/*/*.txt"):
            path.unlink()
        PREPARE.main(["audio/train", "--dev", "audio/dev", "--manifest-dir", "bare"])
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(command))
    message = capsys.readouterr().err
    assert stop.value.code == 2 and message.count("\n") == 1 and words in message
    assert not (tmp_path / "exp").exists()


@pytest.mark.parametrize("out_of_time", [False, True])
def test_the_slurm_script_requeues_only_when_time_runs_out(tmp_path, out_of_time):
    """SLURM's three commands are stand-ins that write down how they were called."""
    step = "echo $$ >step; exec sleep 60" if out_of_time else "exit 2"
    for name, body in {"srun": step, "scancel": "kill $(cat step)", "scontrol": "echo first; echo second"}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >>calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "x",
        "SLURM_NNODES": "2",
        "SLURM_JOB_ID": "7",
    }
    job = subprocess.Popen([ROOT / "scripts/train.slurm", "ssl.pretrain", "--seed", "1"], cwd=tmp_path, env=env)
    if out_of_time:
        wait_until((tmp_path / "step").exists, "the step has started")
        job.send_signal(signal.SIGUSR1)
    assert job.wait(30) == (0 if out_of_time else 2)
    calls = (tmp_path / "calls").read_text()
    assert "first:29400 --rdzv-id 7 -m ssl.pretrain --seed 1" in calls
    assert ("scontrol requeue 7" in calls) == out_of_time


def test_the_base_recipe_plans_within_a_tenth_of_the_published_run(plan):
    figures = plan(f"--config {ROOT}/configs/base-pretrain.toml --world-size 8 --num-updates 226500 --model tiny")
    updates_per_epoch = 961 * 3600 / figures["real_batch_duration"]
    assert figures["real_batch_duration"] == pytest.approx(4402, rel=0.1)
    assert figures["frames_per_update"] == pytest.approx(111_000, rel=0.1)
    assert figures["frames_per_update"] / figures["real_batch_duration"] / 50 == pytest.approx(0.50, abs=0.005)
    assert updates_per_epoch == pytest.approx(755, rel=0.1)
    assert figures["warmup_updates"]["rate"] / updates_per_epoch == pytest.approx(6.6, rel=0.1)
    assert figures["warmup_updates"]["regularisers"] == pytest.approx(2500, rel=0.1)


@pytest.mark.parametrize("name", ["base-finetune", "large-pretrain", "large-finetune"])
def test_the_other_recipes_are_read(plan, name):
    figures = plan(f"{name.partition('-')[2]} --config {ROOT}/configs/{name}.toml --model tiny --batch-duration 20")
    assert figures["batch_duration"] == 20 and "ignored" not in figures["stderr"]
