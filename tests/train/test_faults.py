"""Each fault that a long run meets, injected into real processes."""

import os
import re
import signal
import time

import numpy as np
import pytest
import soundfile
import torch

from tests.train.kit import Job, label, make_corpus, relative_error, train, weights_of

PAIR = "--world-size 2 --batch-duration 12"


def checkpoint(job, update):
    return job.folder / "checkpoints" / f"update-{update:09d}.pt"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize("where", ["output", "gradient"])
def test_one_non_finite_update_is_skipped_and_explained(tunes, tmp_path, stage, where):
    flags = f"{PAIR} --num-updates 5 --save-every-n 1 --keep-last-k 9"
    job = train(stage, tunes, tmp_path / "run", flags, not_finite=([3], 1, where), spy=())
    before, after = (torch.load(checkpoint(job, update)) for update in (2, 3))
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    optimizers = [each["training"]["optimizer_states"] for each in (before, after)]
    torch.testing.assert_close(*optimizers, rtol=0, atol=0)
    (event,) = job.events("skipped_update")
    bad_cuts = next(line["cuts"] for line in job.seen("train") if (line["update"], line["rank"]) == (3, 1))
    assert "on rank 1" in event["text"] and "on rank 0" not in event["text"]
    assert "encoder.stacks.1" in event["text"] and " ".join(bad_cuts) in event["text"]
    assert job.result["rollbacks"] == 0 and job.weights().isfinite().all()


def test_inf_check_names_the_module_as_it_happens(tunes, tmp_path):
    job = train("pretrain", tunes, tmp_path / "run", "--num-updates 3 --inf-check 1", not_finite=([2], 0))
    assert re.search(r"--inf-check: on rank 0, the output of encoder\S* is not finite", job.stderr)


def test_a_streak_rolls_back_and_a_resume_after_that_has_the_same_bits(tunes, tmp_path, stage):
    flags, fault = f"{PAIR} --num-updates 36 --save-every-n 4 --base-lr 0.02", {"not_finite": (range(21, 99), 1)}
    whole = train(stage, tunes, tmp_path / "whole", flags, **fault)
    (event,) = whole.events("rollback")
    assert (event["update"], whole.result["base_lr"]) == (25, 0.01) and 0 < event["to_update"] <= 20
    assert [line["update"] for line in whole.metrics] == list(range(1, 37))
    for update in (23, 30):
        train(stage, tunes, tmp_path / "run", flags, -signal.SIGKILL, signal_at=(update, signal.SIGKILL), **fault)
    assert torch.equal(train(stage, tunes, tmp_path / "run", flags, **fault).weights(), whole.weights())


@pytest.mark.parametrize(("flag", "rollbacks"), [("", 3), ("--auto-recover 0", 0)])
def test_a_run_that_cannot_recover_stops_with_a_diagnosis(tunes, tmp_path, flag, rollbacks):
    flags = f"{PAIR} --num-updates 30 {flag}"
    job = train("pretrain", tunes, tmp_path / "run", flags, 2, not_finite=(range(2, 99), 0, "output", 99))
    assert len(job.events("rollback")) == rollbacks
    assert job.stderr.count("error:") == 1 and "were not finite" in job.stderr and "zipssl diagnose" in job.stderr


def test_a_collapsing_fp16_scale_rolls_back(tunes, tmp_path):
    flags = "--world-size 2 --batch-duration 6 --num-updates 20 --precision fp16"
    job = train("pretrain", tunes, tmp_path / "run", flags, not_finite=(range(3, 99), 1, "gradient"))
    (event,) = job.events("rollback")
    assert "encoder.stacks.1" in job.events("skipped_update")[-1]["text"]
    assert "loss scale collapsed" in event["text"] and job.metrics[-1]["loss_scale"] >= 0.25


def test_a_lasting_rise_rolls_back_to_before_it(tunes, tmp_path):
    job = train("pretrain", tunes, tmp_path / "run", f"{PAIR} --num-updates 80", wreck_weights=(50,))
    (event,) = job.events("rollback")
    assert "the loss rose" in event["text"] and 20 <= event["to_update"] < 50
    assert job.result["valid_masked_accuracy"] > 1.3 * job.result["valid_commonest_accuracy"]


def test_a_far_too_high_rate_backs_off_until_it_learns(tunes, tmp_path, stage):
    job = train(stage, tunes, tmp_path / "run", "--batch-duration 12 --num-updates 90 --base-lr 5")
    assert job.result["rollbacks"] >= 1 and job.result["base_lr"] < 0.1
    assert job.result["valid_loss"] < 0.5 * job.metrics[0]["loss"]


def test_after_giving_up_a_lower_rate_goes_on_from_the_last_good_checkpoint(tunes, tmp_path):
    flags, folder = "--batch-duration 12 --num-updates 60 --auto-recover 0", tmp_path / "run"
    assert "the run diverged" in train("pretrain", tunes, folder, f"{flags} --base-lr 5", 2).stderr
    job = train("pretrain", tunes, folder, f"{flags} --base-lr 0.04")
    assert job.result["valid_loss"] < job.metrics[0]["loss"] and not (folder / "diverged.json").exists()


def test_a_high_rate_for_the_heads_alone_is_no_alarm(tunes, tmp_path):
    flags = "--batch-duration 12 --num-updates 40 --base-lr 0.3 --encoder-lr-scale 0.1 --freeze-encoder-updates 5"
    assert train("finetune", tunes, tmp_path / "run", flags).result["rollbacks"] == 0


def test_a_run_that_learns_nothing_at_a_usual_rate_is_warned_of(tunes, tmp_path):
    job = train(
        "finetune", tunes, tmp_path / "run", "--batch-duration 1 --num-updates 200 --base-lr 1e-7 --save-every-n 999"
    )
    assert len(job.events("not_learning")) == 1 and job.result["rollbacks"] == 0


def test_worse_validation_names_the_best_checkpoint_which_is_kept_with_old_ones(tunes, tmp_path):
    flags = "--batch-duration 4 --num-updates 40 --valid-interval 10 --save-every-n 1"
    job = train("pretrain", tunes, tmp_path / "run", flags, worse_validation=(20,))
    assert str(job.folder / "best-valid.pt") in job.events("validation_worse")[0]["text"]
    assert torch.load(job.folder / "best-valid.pt")["update"] == 10
    kept = {int(path.stem[-9:]) for path in job.folder.glob("checkpoints/*.pt")}
    assert {0, 16, 32, 38, 39, 40} <= kept and len(kept) < 10


def test_a_rank_that_runs_out_of_memory_redoes_its_share(tunes, tmp_path, stage):
    flags = "--world-size 2 --batch-duration 30 --num-updates 4 --regularisers 0"
    roomy = train(stage, tunes, tmp_path / "roomy", flags, spy=())
    tight = train(stage, tunes, tmp_path / "tight", flags, spy=(), small_memory=(10, 1))
    assert relative_error(tight.gradient(), roomy.gradient()) < 1e-5
    assert [line["loss"] for line in tight.metrics] == pytest.approx([line["loss"] for line in roomy.metrics], 1e-4)
    assert tight.stderr.count("rank 1 ran out of memory") in (1, 2)  # the lower cap is kept


def test_an_utterance_that_cannot_fit_is_named_and_skipped(tmp_path):
    manifests = make_corpus(tmp_path, num_train=6, notes=(4, 12), seed=1)
    lengths = {path.stem: soundfile.info(path).duration for path in (tmp_path / "train").rglob("*.wav")}
    second, longest = sorted(lengths, key=lengths.get)[-2:]
    flags = "--num-epochs 1 --crop-duration 10"
    job = train("pretrain", manifests, tmp_path / "run", flags, small_memory=(lengths[second] + 0.01, 0))
    assert re.fullmatch(rf"\S*{longest}\tout of memory.*\n", (job.folder / "skipped-cuts.tsv").read_text())


def test_auto_finds_a_cap_that_fits_and_keeps_the_batch(tunes, tmp_path, stage):
    flags = "--world-size 2 --batch-duration 60 --num-updates 2 --max-duration auto"
    job = train(stage, tunes, tmp_path / "run", flags, small_memory=(15, 1))
    assert 10 <= float(re.search(r"auto chose (\S+) s", job.stderr)[1]) <= 18
    assert "effective batch: 60 s" in job.stderr
    assert "ran out of memory" not in job.stderr


@pytest.mark.parametrize("when", ["before", "during"])
def test_bad_audio_is_skipped_and_listed(tmp_path, stage, when):
    manifests, go = make_corpus(tmp_path), tmp_path / "go"
    gone, short, nan = sorted((tmp_path / "train").rglob("*.wav"))[:3]
    gone_dev = next((tmp_path / "dev").rglob("*.wav"))
    flags = "--world-size 2 --batch-duration 20 --num-epochs 4 --num-workers 1"
    job = (
        Job(stage, manifests, tmp_path / "run", flags, pause_at=(5, go)).wait_for_update(4)
        if when == "during"
        else None
    )
    gone.unlink()
    gone_dev.unlink()
    os.truncate(short, 9000)
    soundfile.write(nan, soundfile.read(nan)[0] * np.nan, 16000, "FLOAT")
    go.touch()
    job = (job or Job(stage, manifests, tmp_path / "run", flags)).wait()
    listed = (job.folder / "skipped-cuts.tsv").read_text().splitlines()
    assert len(listed) == 4 and job.weights().isfinite().all()
    for path, reason in {gone: "not exist", gone_dev: "not exist", short: "cut short", nan: "NaN"}.items():
        assert any(path.stem in line and reason in line for line in listed)


def test_a_large_share_of_bad_audio_stops_the_run(tmp_path, stage):
    manifests = make_corpus(tmp_path)
    for path in (tmp_path / "train").rglob("*.wav"):
        path.unlink()
    job = train(stage, manifests, tmp_path / "run", f"{PAIR} --num-updates 50", 2)
    assert "could not be used" in job.stderr and "skipped-cuts.tsv" in job.stderr


@pytest.mark.parametrize(
    ("number", "whom"), [(signal.SIGTERM, "launcher"), (signal.SIGUSR1, "self"), (signal.SIGINT, "group")]
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_saves_at_the_next_update_and_leaves_no_process(tunes, tmp_path, number, whom, ranks):
    flags = f"--world-size {ranks} --batch-duration 8 --num-updates 500 --num-workers 1"
    job = train("pretrain", tunes, tmp_path / "run", flags, signal_at=(3, number, ranks - 1, whom))
    assert not job.result["finished"] and job.result["updates"] in (3, 4)
    assert weights_of(checkpoint(job, job.result["updates"])).isfinite().all()


def test_a_full_disk_and_flipped_bytes_leave_a_checkpoint_to_resume_from(tunes, tmp_path):
    flags, folder = f"{PAIR} --num-updates 12 --save-every-n 3", tmp_path / "run"
    full = train("pretrain", tunes, folder, flags, 2, full_disk=(8,))
    assert "update-000000009.pt" in full.stderr.splitlines()[-1] and not checkpoint(full, 9).exists()
    content = bytearray(checkpoint(full, 6).read_bytes())
    content[-len(content) // 4 :: 997] = bytes(byte ^ 1 for byte in content[-len(content) // 4 :: 997])
    checkpoint(full, 6).write_bytes(content)
    resumed = train("pretrain", tunes, folder, flags)
    assert re.search(r"update-000000006.pt is damaged.*\nresuming from \S*update-000000003.pt", resumed.stderr)
    assert torch.equal(resumed.weights(), train("pretrain", tunes, tmp_path / "whole", flags).weights())


@pytest.mark.parametrize("optimizer", ["scaled-adam", "adamw"])
def test_training_goes_on_while_a_checkpoint_is_written_which_holds_its_own_update(tunes, tmp_path, optimizer):
    flags = f"--batch-duration 6 --num-updates 8 --save-every-n 4 --average-period 1 --optimizer {optimizer}"
    slow = train("pretrain", tunes, tmp_path / "slow", flags, slow_disk=(4, 8))
    stopped = train("pretrain", tunes, tmp_path / "stopped", flags, signal_at=(4, signal.SIGTERM), slow_disk=(4, 4))
    found, expected = (torch.load(checkpoint(job, 4)) for job in (slow, stopped))
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
    assert found["training"]["progress"]["rollback_points"] == [0, 4]
    assert torch.equal(found["training"]["average"], expected["training"]["average"])
    checkpoint(slow, 8).unlink()
    weights = slow.weights()
    assert torch.equal(train("pretrain", tunes, slow.folder, flags).weights(), weights)


def test_a_rollback_waits_for_the_checkpoint_that_is_being_written(tunes, tmp_path):
    flags, fault = f"{PAIR} --num-updates 28 --save-every-n 10", {"not_finite": (range(21, 99), 1)}
    quick = train("pretrain", tunes, tmp_path / "quick", flags, **fault)
    slow = train("pretrain", tunes, tmp_path / "slow", flags, slow_disk=(20, 25), **fault)
    assert slow.result["rollbacks"] == 1 and torch.equal(slow.weights(), quick.weights())
    assert sorted(os.listdir(slow.folder / "checkpoints")) == sorted(os.listdir(quick.folder / "checkpoints"))


def test_a_failed_write_ends_the_run_before_its_next_checkpoint(tunes, tmp_path):
    flags = f"{PAIR} --num-updates 200 --save-every-n 50 --log-interval 5"
    job = train("pretrain", tunes, tmp_path / "run", flags, 2, full_disk=(2,))
    assert "update-000000050.pt: File too large" in job.stderr and job.stderr.count("error:") == 1
    assert job.metrics[-1]["update"] < 95


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "rank 2 was killed"), (signal.SIGSTOP, "rank 2 died, or")]
)
def test_a_dead_or_hung_rank_is_named_in_time(tunes, tmp_path, number, words):
    started = time.time()
    flags = "--world-size 3 --num-updates 50 --rank-timeout 6"
    job = train("pretrain", tunes, tmp_path / "run", flags, 2, signal_at=(2, number, 2, "self"))
    assert words in job.stderr and job.stderr.count("error:") == 1
    assert time.time() - started < 120  # not gloo's half an hour


def test_a_rank_whose_weights_differ_is_named(tunes, tmp_path):
    flags = "--world-size 3 --batch-duration 9 --num-updates 20 --save-every-n 4"
    job = train("pretrain", tunes, tmp_path / "run", flags, 2, drift=(3, 1))
    assert "the weights of rank 1 differ" in job.stderr and not checkpoint(job, 4).exists()


def test_a_second_run_in_the_folder_is_refused(tunes, tmp_path):
    first = Job("pretrain", tunes, tmp_path / "run", "--num-updates 3", pause_at=(2, tmp_path / "go")).wait_for_update(
        1
    )
    second = train("pretrain", tunes, tmp_path / "run", "--num-updates 3", 2)
    (tmp_path / "go").touch()
    assert f"another run (process {first.pid} on" in second.stderr
    assert len(first.wait().metrics) == 3


def test_a_resume_of_another_run_is_refused_and_changes_nothing(tmp_path, stage):
    manifests, other = make_corpus(tmp_path / "a", 6), make_corpus(tmp_path / "b", 7)
    label(manifests, lambda corpus, row: np.zeros(corpus.num_samples[row] // 320, int), 4, name="other")
    job = train(stage, manifests, tmp_path / "run", "--num-updates 2")
    before = snapshot(job.folder)
    differences = {
        f"--manifest-dir {other}": "other cuts",
        "--encoder-dim 16,32": "--encoder-dim (was 16,24, is now 16,32)",
        "--seed 7": "--seed (was 42, is now 7)",
        f"--init {job.result['checkpoint']}": "--init weights, by checksum (was none",
        **(
            {f"--label-dir {manifests}/other": "other codebook"}
            if stage == "pretrain"
            else {"--tokens bpe": "--tokens"}
        ),
    }
    for flags, words in differences.items():
        assert words in train(stage, manifests, job.folder, f"--num-updates 4 {flags}", 2).stderr
    assert snapshot(job.folder) == before


@pytest.mark.parametrize(("first", "second"), [("scaled-adam", "muon"), ("adamw", "scaled-adam"), ("muon", "adamw")])
def test_a_switch_of_optimiser_keeps_the_run_and_goes_on_improving(tunes, tmp_path, first, second):
    flags, folder = "--batch-duration 12 --num-updates 70", tmp_path / "run"
    train("pretrain", tunes, folder, f"{flags} --optimizer {first}", signal_at=(15, signal.SIGTERM))
    job = train("pretrain", tunes, folder, f"{flags} --optimizer {second}")
    losses, rates = ([line[name] for line in job.metrics] for name in ("loss", "lr"))
    assert len(losses) == 70 and rates[15] < 0.2 * max(rates[15:]) and job.result["rollbacks"] == 0
    assert np.mean(losses[-10:]) < np.mean(losses[15:25]) < np.mean(losses[:5])
