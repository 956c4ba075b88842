"""The inputs that the training device makes, against those that the loaders once made in numpy."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from tests.data.test_datasets import everything, finetuning, inputs_of, noise, prepare, pretraining
from tests.train.kit import label

# Evenly spaced values of each case's `inputs` in the first two epochs, as the loaders of commit fd4b613 gave them.
REFERENCE = Path(__file__).with_name("numpy_inputs.npz")
STRIDES = {"fbank": 97, "waveform": 389}
GPU_PATH = "--compile 1 --on-the-fly-feats 1"
CASES = {
    "pretrain": (pretraining, "--crop-duration 1.5 --frequency-masks 2"),
    "finetune": (finetuning, "--frequency-masks 2 --mask-channel-prob 0.3 --enable-musan 1"),
}


def make_clips(folder):
    """Short clips that are joined and get pauses, longer ones that are cropped, and noise of two lengths."""

    def swelling(seconds, seed):
        samples = noise(seconds, seed)
        return samples * (1.1 + np.sin(np.arange(len(samples)) / 900 + seed))

    clips = {f"x/clip{n}": (swelling(0.3 + n / 30, n), "ab") for n in range(12)}
    clips |= {f"z/long{n}": (swelling(2.1 + n / 3, n), "ba") for n in range(2)}
    manifests = prepare(folder / "speech", clips)
    label(manifests, lambda corpus, row: np.arange(corpus.num_samples[row] // 320) % 7, 7)
    noises = prepare(folder / "noise", {f"hum{s}": (swelling(s, 20), "a") for s in (0.5, 3)})
    shutil.copy(noises / "cuts_train.jsonl.gz", manifests / "musan_cuts.jsonl.gz")
    return manifests


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return make_clips(tmp_path_factory.mktemp("clips"))


def assert_equal_but_for_fp16(found, expected):
    """A value on the edge between two fp16 numbers may round to either, and jitter then spreads it to two bins."""
    errors = np.abs(found - expected)
    assert (errors > 1e-4).mean() < 0.005 and errors.max() < 0.016


@pytest.mark.parametrize(("frontend", "path"), [("fbank", ""), ("fbank", GPU_PATH), ("waveform", "")])
@pytest.mark.parametrize("case", CASES)
def test_the_inputs_are_those_that_numpy_made(clips, case, frontend, path, device):
    build, flags = CASES[case]
    task = build(clips, f"{flags} --frontend {frontend} {path}")
    batches = [task.datasets["train"].load(everything(task, epoch)).arrays for epoch in (0, 1)]
    assert batches[0]["speech"].shape[1] == (160 if (frontend, path) == ("fbank", "") else 320)
    assert case == "pretrain" or {"noise", "pause_rows"} <= batches[0].keys()
    with torch.autocast(device, torch.bfloat16):
        found = np.concatenate([inputs_of(task, arrays, device).ravel()[:: STRIDES[frontend]] for arrays in batches])
    expected = np.load(REFERENCE)[f"{case}/{frontend}"]
    assert_equal_but_for_fp16(found, expected)
    assert frontend == "fbank" or np.abs(found - expected).max() < 1e-6


@pytest.mark.parametrize("path", ["", GPU_PATH, "--frontend waveform"])
@pytest.mark.parametrize("case", CASES)
def test_an_utterance_is_the_same_alone_in_a_batch_and_in_a_joined_one(clips, case, path):
    build, flags = CASES[case]
    task = build(clips, f"{flags} {path}")
    draws = everything(task)
    whole, alone = (
        task.datasets["train"].load(draws),
        [task.datasets["train"].load(draws[n : n + 1]) for n in range(len(draws))],
    )
    joined = task.datasets["train"].join(
        [task.datasets["train"].load(draws[:2]), task.datasets["train"].load(draws[2:])]
    )
    assert joined.cut_ids == whole.cut_ids and joined.arrays.keys() == whole.arrays.keys()
    for name in whole.arrays.keys() - {"speech", "noise"}:
        assert name.endswith("_rows") or np.array_equal(joined.arrays[name], whole.arrays[name]), name
    before = {name: array.copy() for name, array in whole.arrays.items()}
    inputs = inputs_of(task, whole.arrays)
    assert all(np.array_equal(whole.arrays[name], array) for name, array in before.items())  # a retry needs them
    assert_equal_but_for_fp16(inputs_of(task, joined.arrays), inputs)
    for row, length, batch in zip(inputs, whole.arrays["input_lengths"], alone, strict=True):
        assert_equal_but_for_fp16(inputs_of(task, batch.arrays)[0], row[:length])
        assert not row[length:].any()


@pytest.mark.parametrize("path", [GPU_PATH, "--frontend waveform"])
@pytest.mark.parametrize("num_int16", [3, 6])
def test_16_bit_audio_travels_as_it_is_unless_it_meets_other_audio(tmp_path, path, num_int16):
    clips = {f"clip{n}": (np.round(noise(0.5 + n / 3, n) * 32768) / 32768, "a") for n in range(6)}
    task = finetuning(prepare(tmp_path, clips), f"{path} --speed-perturb 0")
    expected = inputs_of(task)
    for name in list(clips)[:: 6 // num_int16]:
        soundfile.write(tmp_path / "audio" / f"{name}.wav", (clips[name][0] * 32768).astype(np.int16), 16000)
    arrays = task.datasets["train"].load(everything(task)).arrays
    assert arrays["speech"].dtype == (np.int16 if num_int16 == 6 else np.float32)
    assert np.array_equal(inputs_of(task, arrays), expected)


def test_the_gpu_path_still_uses_the_cache(clips):
    task = pretraining(clips, "--compile 1")
    assert task.datasets["train"].load(everything(task)).arrays["speech"].dtype == np.float16


@pytest.mark.parametrize("path", ["", GPU_PATH])
def test_audio_that_would_overflow_is_skipped_and_named(tmp_path, path):
    manifests = prepare(tmp_path, {name: (noise(2.5), "a") for name in ("fine", "loud", "huge", "nan")})
    for name, scale in {"loud": 32768, "huge": 1e20, "nan": np.nan}.items():
        soundfile.write(tmp_path / "audio" / f"{name}.wav", scale * noise(2.5), 16000, "FLOAT")
    task = finetuning(manifests, path)
    batch = task.datasets["train"].load(everything(task))
    reasons = " ".join(batch.skipped.values())
    assert "huge.wav holds samples far outside" in reasons and "nan.wav holds samples that are NaN" in reasons
    assert len(batch.cut_ids) == 2 and np.isfinite(inputs_of(task, batch.arrays)).all()
