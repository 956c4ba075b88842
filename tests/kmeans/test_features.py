import numpy as np
import pytest
import scipy.ndimage
import scipy.spatial
import soundfile
import torch
from lhotse.features.kaldi.layers import Wav2MFCC

from kmeans.clustering import discriminants, fit_centres, nearest_centres
from kmeans.config import DumpConfig, FeatureConfig
from kmeans.dump import draw_sample
from kmeans.features import FeatureExtractor, map_frames
from kmeans.mfcc import fairseq_mfcc, stacked_cepstra
from tests.kmeans.tones import prepare, speak, write_tones
from zipssl.data.corpus import Corpus
from zipssl.data.shares import Portion


@pytest.mark.filterwarnings("ignore")
def test_mfcc_equals_lhotses_with_fairseqs_differences():
    samples = speak([0, 1, 2], np.random.default_rng(0))
    reference = Wav2MFCC(snip_edges=True, high_freq=0, num_filters=23, num_ceps=13, cepstral_lifter=22)
    blocks = [reference(torch.from_numpy(samples)[None])[0].numpy()]
    for _ in range(2):
        blocks.append(scipy.ndimage.correlate1d(blocks[-1], np.arange(-2, 3) / 10, axis=0, mode="nearest"))
    np.testing.assert_allclose(fairseq_mfcc(samples), np.hstack(blocks), atol=2e-3)


def test_cepstra_ignore_gain_and_channel():
    samples = speak([0, 1, 2, 3, 4], np.random.default_rng(0))
    muffled = 3 * np.convolve(samples, [0.6, 0.4])[:-1]
    clean = stacked_cepstra(samples)
    assert np.abs(stacked_cepstra(muffled) - clean).mean() < 0.03 * np.abs(clean).mean()


@pytest.mark.parametrize("hop", [160, 320])
def test_the_pieces_of_a_long_cut_join_without_a_gap(tmp_path, monkeypatch, hop):
    """The audio is its own sample index, and each frame is the first sample of a whole window."""
    monkeypatch.setattr("kmeans.features.MAX_CHUNK_SAMPLES", 8000)
    write_tones(tmp_path / "dev", 1, seed=0)
    (tmp_path / "train").mkdir()
    for length in (7999, 8001, 16000, 30011):
        soundfile.write(tmp_path / f"train/{length}.wav", np.arange(length) / 2**16, 16000, "FLOAT")
    prepare(tmp_path)
    corpus = Corpus.of_split(tmp_path / "manifests", "train")

    def compute(batch):
        return [samples[: len(samples) - 399 : hop, None] * 2**16 for samples in batch]

    extractor = FeatureExtractor(FeatureConfig("mfcc"), 16000 // hop, 1, compute, batch_samples=20000)
    found = dict(map_frames(extractor, corpus, range(4), np.ravel))
    for row, length in enumerate(corpus.num_samples):
        assert found[row].tolist() == list(range(0, length - 399, hop))


def test_the_sample_is_bounded_and_spread_over_the_corpus(tones):
    """Each frame is its cut's length and its own place in the cut."""

    def compute(batch):
        return [np.array([(len(each), frame) for frame in range(len(each) // 320)], np.float32) for each in batch]

    corpus = Corpus.of_split(tones / "manifests", "train")
    extractor = FeatureExtractor(FeatureConfig("cepstra"), 50, 2, compute)
    whole = [(Portion("", "", "", corpus, range(len(corpus))), 1.0)]
    frames = draw_sample(whole, extractor, DumpConfig(extractor.config, "", max_frames=1000), 1).frames
    assert 990 <= len(frames) <= 1000
    assert set(frames[:, 0]) == set(corpus.num_samples)
    assert np.mean(frames[:, 1] / (frames[:, 0] / 320)) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("backend", ["faiss", "sklearn"])
def test_every_point_counts_in_the_fit(backend):
    """Left to itself, faiss would fit two centres to 512 of them."""
    points = np.random.default_rng(0).standard_normal((20_000, 3), dtype=np.float32)
    points[::2] += 20
    centres = fit_centres(points, 2, backend, seed=0)
    np.testing.assert_allclose(
        centres[np.argsort(centres[:, 0])], [points[1::2].mean(0), points[::2].mean(0)], atol=1e-3
    )


def test_nearest_centres_equal_a_tree_search():
    random = np.random.default_rng(0)
    points, centres = (random.standard_normal((count, 5), dtype=np.float32) for count in (1500, 500))
    assert nearest_centres(points, centres).tolist() == scipy.spatial.KDTree(centres).query(points)[1].tolist()


def test_discriminants_find_a_planted_direction_beside_a_louder_one():
    random = np.random.default_rng(0)
    classes = random.integers(2, size=4000)
    frames = random.standard_normal((4000, 6), dtype=np.float32) * np.float32([5, 1, 1, 1, 1, 1])
    frames[:, 3] += 4 * classes - 2
    best = discriminants(frames, classes)[:, 0]
    assert abs(best[3]) > 0.99 * np.linalg.norm(best)
