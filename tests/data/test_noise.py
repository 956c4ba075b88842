"""Noise in pretraining."""

import numpy as np
import pytest

from tests.data.test_datasets import everything, inputs_of, noise, prepare, pretraining
from tests.train.kit import make_corpus
from zipssl.errors import UserError


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    root = tmp_path_factory.mktemp("noise")
    return make_corpus(root / "tunes", 40, notes=(4, 7)), prepare(root, {"hiss": (noise(1), "a")})


@pytest.mark.parametrize(
    ("flags", "highest_db"), [("--overlap-prob 0.5", 5), ("--noise-prob 0.5 --noise-cuts {}/cuts_train.jsonl.gz", 20)]
)
def test_under_half_of_an_utterance_is_covered_and_its_labels_and_masks_stay(corpora, flags, highest_db):
    tasks = [pretraining(corpora[0], f"--frontend waveform {extra}") for extra in ("", flags.format(corpora[1]))]
    clean, noisy = (task.datasets["train"].load(everything(task)).arrays for task in tasks)
    assert all(np.array_equal(noisy[name], array) for name, array in clean.items())
    speech = inputs_of(tasks[0])
    added, snrs_db = inputs_of(tasks[1]) - speech, []
    for own, other, length in zip(speech, added, everything(tasks[0]).lengths, strict=True):
        if len(covered := np.flatnonzero(other)):
            stretch = other[covered[0] : covered[-1] + 1]
            assert len(stretch) <= length / 2
            snrs_db.append(10 * np.log10(np.mean(own[:length] ** 2) / np.mean(stretch**2)))
    assert 12 <= len(snrs_db) <= 28 and min(snrs_db) > -5.1 and highest_db / 2 < max(snrs_db) < highest_db + 0.1
    assert "noise_rows" not in tasks[1].datasets["dev"].load_item(0, 0).arrays


@pytest.mark.parametrize("path", ["", "--compile 1 --on-the-fly-feats 1"])
def test_filterbanks_change_only_under_the_noise_and_not_with_the_batch(corpora, path):
    flags = f"--overlap-prob 0.4 --noise-prob 0.4 --noise-cuts {corpora[1]}/cuts_train.jsonl.gz"
    clean, noisy = (pretraining(corpora[0], f"--spectral-jitter 0 {path} {extra}") for extra in ("", flags))
    draws, dataset = everything(noisy), noisy.datasets["train"]
    inputs, is_covered = inputs_of(noisy), np.repeat(dataset.load(draws).arrays["noise_rows"] >= 0, 2, axis=1)
    assert np.array_equal((inputs > inputs_of(clean)).any(axis=2), is_covered) and is_covered.any(axis=1).sum() > 24
    for index in range(0, len(draws), 5):
        alone = inputs_of(noisy, dataset.load(draws[index : index + 1]).arrays)[0]
        np.testing.assert_allclose(alone, inputs[index, : len(alone)], atol=0.02 if path else 1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--noise-prob 0.1", "Give --noise-cuts"), ("--overlap-prob 0.9 --noise-cuts x", "more than 1")],
)
def test_impossible_noise_is_refused(corpora, flags, message):
    with pytest.raises(UserError, match=message):
        pretraining(corpora[0], flags)
