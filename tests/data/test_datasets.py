"""What the two tasks load: crops, joins, masks, speeds and noise."""

import re
import shutil

import numpy as np
import pytest
import soundfile
import torch

from finetune.task import FinetuneTask
from finetune.train import COMMAND as FINETUNE
from manifests.prepare import COMMAND as PREPARE
from tests.train.kit import SIZES, label, make_corpus
from zipssl.data import utterances
from zipssl.data.sampler import SampledItems
from zipssl.errors import UserError
from zipssl.models import output_layer
from zipssl.pretrain.command import COMMAND as PRETRAIN
from zipssl.pretrain.task import PretrainTask
from zipssl.train.task import StepContext

NUM_CLASSES = 400


def pretraining(manifests, flags=""):
    return PretrainTask(PRETRAIN.parse(f"--manifest-dir {manifests} {SIZES} {flags}".split(), "")[0], None)


def finetuning(manifests, flags=""):
    return FinetuneTask(
        FINETUNE.parse(f"--manifest-dir {manifests} --tokens char {SIZES} {flags}".split(), "")[0], None
    )


def everything(task, epoch=0):
    items = np.arange(task.datasets["train"].count(epoch))
    return SampledItems(np.full(len(items), epoch), items, task.datasets["train"].lengths(epoch, items))


def inputs_of(task, arrays=None, device="cpu"):
    arrays = arrays or task.datasets["train"].load(everything(task)).arrays
    tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    return task.datasets["train"].make_inputs(tensors).cpu().numpy()


def prepare(folder, clips, rate=16000):
    for name, (samples, text) in clips.items():
        path = folder / "audio" / f"{name}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples, rate, "FLOAT")
        path.with_suffix(".txt").write_text(text)
    dev = folder / "dev"
    dev.mkdir()
    soundfile.write(dev / "dev.wav", np.random.default_rng(0).normal(0, 0.1, rate), rate)
    (dev / "dev.txt").write_text("a")
    PREPARE.main([folder / "audio", "--dev", dev, "--manifest-dir", folder / "manifests"])
    return folder / "manifests"


def noise(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, int(seconds * 16000))


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize(("frontend", "label_hz"), [("fbank", 50), ("fbank", 100), ("waveform", 50)])
def test_crops_and_joins_stay_aligned_with_labels_that_are_the_frame_index(tmp_path, rate, frontend, label_hz):
    """The audio beeps in the middle of every seventh frame, so a shift of one frame shows."""

    def beeps(seconds):
        time_s = np.arange(int(seconds * rate)) / rate
        frame, within = np.divmod(time_s * 50, 1)
        return 0.5 * np.sin(2 * np.pi * 2000 * time_s) * (frame % 7 == 3) * (abs(within - 0.5) < 0.15)

    manifests = prepare(tmp_path, {f"s/{s}": (beeps(s), "a") for s in (0.513, 0.77, 0.9, 3.31, 5.007, 7.9)}, rate)
    per_frame = label_hz // 50
    label(
        manifests, lambda c, row: np.arange(c.num_samples[row] * label_hz // 16000) // per_frame, NUM_CLASSES, label_hz
    )
    task = pretraining(manifests, f"--frontend {frontend} --crop-duration 2 --pred-nomask-weight 1 --spectral-jitter 0")
    starts = set()
    for epoch in range(6):
        arrays = task.datasets["train"].load(everything(task, epoch)).arrays
        inputs = inputs_of(task, arrays)
        inputs = np.exp(inputs) if frontend == "fbank" else inputs[:, :-80] ** 2
        energy = inputs.reshape(arrays["frame_mask"].size, -1).sum(axis=1)[arrays["scored"]]
        assert np.array_equal(energy > 0.2 * energy.max(), arrays["labels"] % 7 == 3)
        starts.add(int(arrays["labels"][-100]))
    assert len(starts) > 3


@pytest.mark.parametrize("frontend", ["fbank", "waveform"])
def test_masks_stay_out_of_padding_and_do_not_depend_on_the_batch(tunes, frontend):
    task = pretraining(tunes, f"--frontend {frontend}")
    draws = everything(task)
    arrays = task.datasets["train"].load(draws).arrays
    frames = task.encoder_config.input_spec.frames_of_samples(draws.lengths + 80)
    assert np.array_equal(frames, draws.lengths // 320)
    for index, mask in enumerate(arrays["frame_mask"]):
        alone = task.datasets["train"].load(draws[index : index + 1]).arrays
        assert mask[: frames[index]].any() and not mask[frames[index] :].any()
        assert np.array_equal(alone["frame_mask"][0], mask[: frames[index]])
    assert (
        task.losses(task.build_model(), {k: torch.from_numpy(v) for k, v in arrays.items()}, StepContext())["loss"] > 0
    )


def test_a_gpus_aligned_sizes_change_nothing_in_pretraining(tunes, monkeypatch):
    task = pretraining(tunes)
    model, arrays, results = task.build_model(), task.datasets["train"].load(everything(task)[:3]).arrays, []
    for step in (output_layer.CPU_STEP, output_layer.GPU_STEP):
        monkeypatch.setattr(output_layer, "CPU_STEP", step)
        sums = task.losses(model, {k: torch.from_numpy(v) for k, v in arrays.items()}, StepContext())
        results.append([sums, torch.autograd.grad(sums["loss"], [model.encoder.mask_emb, model.final_proj.weight])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("regrouped_up_to", [1000, 5])
def test_short_clips_are_joined_within_a_folder(tmp_path, monkeypatch, regrouped_up_to):
    monkeypatch.setattr(utterances, "_REGROUPED_UP_TO", regrouped_up_to)
    manifests = prepare(
        tmp_path, {f"{who}/{who}{n}": (noise(0.3 + n / 100, n), "a") for who in "xy" for n in range(20)}
    )
    label(manifests, lambda corpus, row: np.zeros(corpus.num_samples[row] // 320, int), 2)
    task = pretraining(manifests)
    draws = everything(task)
    groups = [task.datasets["train"].load(draws[index : index + 1]).cut_ids for index in range(len(draws))]
    assert sorted(cut for group in groups for cut in group) == sorted(set().union(*groups)) and len(draws) == 6
    assert all(len({"x" in cut for cut in group}) == 1 for group in groups) and draws.lengths.min() > 2 * 16000


@pytest.mark.parametrize("frontend", ["fbank", "waveform"])
def test_fine_tuning_gives_short_clips_planned_pauses_and_other_speakers(tmp_path, frontend):
    manifests = prepare(tmp_path, {f"{who}/{who}{n}": (noise(0.4, n), "a") for who in "xy" for n in range(20)})
    task = finetuning(manifests, f"--frontend {frontend} --speed-perturb 0")
    for epoch in (0, 1):
        draws = everything(task, epoch)
        lengths = task.datasets["train"].load(draws).arrays["input_lengths"]
        assert np.array_equal(lengths * 160 if frontend == "fbank" else lengths - 80, draws.lengths)
        assert 16.5 < draws.lengths.sum() / 16000 < 21
        groups = [task.datasets["train"].load(draws[index : index + 1]).cut_ids for index in range(len(draws))]
        assert any(len({"x" in cut for cut in group}) == 2 for group in groups) == bool(epoch)


def test_duration_limits_say_what_they_drop(tmp_path):
    manifests = prepare(tmp_path, {str(s): (noise(s), "a") for s in (0.36, 2, 3, 7.2)})
    notes = "\n".join(finetuning(manifests, "--min-utterance-duration 2 --max-keep-size 48000").notes)
    assert "dropped 1 cut (0.36 s) under 2 s" in notes and "dropped 1 cut (7.2 s) over 3 s" in notes
    with pytest.raises(UserError, match="no train cut is left"):
        finetuning(manifests, "--min-utterance-duration 20")


def test_the_cache_changes_nothing_and_notices_damage(tmp_path):
    manifests = make_corpus(tmp_path, 6)
    plain, cached = finetuning(manifests, "--on-the-fly-feats 1"), finetuning(manifests)
    expected = inputs_of(plain)
    for damage in (False, False, True):
        for path in manifests.rglob("*.cache") if damage else ():
            path.write_bytes(path.read_bytes()[::-1])
        assert np.array_equal(inputs_of(cached), expected)
    assert list(manifests.rglob("*.cache"))


@pytest.mark.parametrize("rate_hz", [25, 50])
def test_the_test_for_impossible_pairs_is_exact(tmp_path, rate_hz):
    """`aab` and its word mark need five frames: four tokens, and a blank between the repeats."""
    step = 50 // rate_hz
    frames = {"short": 4 * step, "exact": 4 * step + 1, "long": 3000}
    manifests = prepare(tmp_path, {f"{name}/{name}": (noise(count / 50), "aab") for name, count in frames.items()})
    task = finetuning(manifests, f"--output-rate {rate_hz}")
    assert re.search(r"1 cut \(.* Hz: short", "".join(task.notes))
    model, lengths = task.build_model(), set()
    for epoch in range(3):
        draws = everything(task, epoch)
        batch = task.datasets["train"].load(draws[:1])
        assert "exact" in batch.cut_ids[0] and len(draws) == 2
        assert task.losses(model, {k: torch.from_numpy(v) for k, v in batch.arrays.items()}, StepContext())[
            "loss"
        ].isfinite()
        lengths.add(round(draws.lengths[1] / 16000, 1))
    assert lengths == {54.5, 60.0, 66.7}
    assert len(everything(finetuning(manifests, f"--output-rate {rate_hz} --use-transducer 1"))) == 3


def test_too_many_impossible_pairs_stop_the_run_and_name_the_remedies(tmp_path):
    manifests = prepare(tmp_path, {"fast": (noise(2), "abc " * 20), "slow": (noise(3), "abc")})
    with pytest.raises(UserError, match=r"40.0%.*--output-rate 50.*--tokens bpe.*--max-dropped-share"):
        finetuning(manifests, "--output-rate 25")
    assert len(everything(finetuning(manifests, "--output-rate 25 --max-dropped-share 1"))) == 1


def test_noise_is_mixed_into_about_half_of_the_utterances_at_10_to_20_db(tmp_path):
    manifests = make_corpus(tmp_path / "tunes", 30, notes=(4, 7))
    shutil.copy(prepare(tmp_path, {"hiss": (noise(1), "a")}) / "cuts_train.jsonl.gz", manifests / "musan_cuts.jsonl.gz")
    clean, noisy = (finetuning(manifests, f"--frontend waveform --enable-musan {flag}") for flag in (0, 1))
    speech, mixed = inputs_of(clean), inputs_of(noisy)
    added = ((mixed - speech) ** 2).sum(axis=1)
    snr_db = 10 * np.log10((speech**2).sum(axis=1)[added > 0] / added[added > 0])
    assert [any(note.startswith("noise: 1 cut") for note in task.notes) for task in (clean, noisy)] == [False, True]
    assert 8 <= len(snr_db) <= 22 and snr_db.min() > 9.9 and snr_db.max() < 20.1


@pytest.mark.parametrize(("words_per_s", "flags", "rate_hz"), [(4, "", 25), (10, "", 50), (4, "--output-rate 50", 50)])
def test_tiny_spells_at_25_hz_unless_the_transcripts_need_50(tmp_path, words_per_s, flags, rate_hz):
    manifests = prepare(tmp_path, {"fast": (noise(2), "abc " * 2 * words_per_s), "slow": (noise(3), "abc")})
    task = finetuning(manifests, flags)
    assert (task.frames_per_s, len(everything(task))) == (rate_hz, 2)
