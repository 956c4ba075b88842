"""The teachers' code for a GPU, against that for a CPU, which takes one cut at a time and searches in numpy."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from kmeans.settings import KmeansSettings
from kmeans.steps import open_extractor
from kmeans.teacher import Teacher
from kmeans.workers import count_workers
from tests.kmeans.test_teachers import FP32_ON_CPU, save_teacher
from tests.kmeans.tones import read_labels, speak

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 2}
WAVEFORM = {**SIZES, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
LARGE = {**WAVEFORM, "feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
WHISPER = {"d_model": 12, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_layers": 1, "encoder_layers": 2}
# The model's type, its sizes, and the batches that cuts of three lengths, one of them twice, should take.
HUB_MODELS = {
    **{
        f"{kind} {name}": (kind, sizes, [4])
        for kind in ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")
        for name, sizes in {"base": WAVEFORM, "large": LARGE}.items()
    },
    "w2v-bert": ("wav2vec2-bert", SIZES, [4]),
    "whisper": ("whisper", {**WHISPER, "encoder_attention_heads": 1}, [3, 1]),
    "data2vec": ("data2vec-audio", WAVEFORM, [2, 1, 1]),
    "hubert with a batch norm": ("hubert", {**WAVEFORM, "conv_pos_batch_norm": True}, [2, 1, 1]),
}


@contextmanager
def as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Teacher, "on_gpu", True)
        patch.setattr(Teacher, "batch_samples", 90 * 16000)
        patch.setattr("kmeans.teacher._BLOCK_SCORES", 1000)
        yield


def save_hub_teacher(folder, kind, sizes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for weight in model.parameters():  # zero biases would keep padding at zero by luck
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    name = {"whisper": "Whisper", "wav2vec2-bert": "SeamlessM4T"}.get(kind, "Wav2Vec2")
    getattr(transformers, f"{name}FeatureExtractor")().save_pretrained(folder)


@pytest.mark.parametrize("name", HUB_MODELS)
def test_a_cuts_neighbours_do_not_change_its_hugging_face_features(tmp_path, device, name):
    kind, sizes, batch_sizes = HUB_MODELS[name]
    save_hub_teacher(tmp_path, kind, sizes)
    speech = speak([0, 1, 2, 1, 0], np.random.default_rng(0)).astype(np.float32)
    cuts = [speech[:9001], speech[-9001:], speech[:500], speech[:15300]]
    options = {"teacher": str(tmp_path), "layer": 2, "precision": "fp32"}
    alone = open_extractor(KmeansSettings(device="cpu", **options)).compute(cuts)
    with as_on_a_gpu():
        extractor = open_extractor(KmeansSettings(device=device, **options))
    seen = []

    def count(module, _inputs, output):
        if hasattr(module, "main_input_name"):
            seen.append(len(output[0]))

    with torch.nn.modules.module.register_module_forward_hook(count):
        together = extractor.compute(cuts)
    assert seen == batch_sizes
    for found, expected in zip(together, alone, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("kind", ["ours", "hubert"])
def test_labels_found_on_the_device_equal_numpys(kmeans, own_tones, folder, tmp_path, device, kind, monkeypatch):
    teacher = tmp_path / "teacher"
    save_teacher(teacher) if kind == "ours" else save_hub_teacher(teacher, kind, WAVEFORM)
    next(own_tones.glob("dev/*")).unlink()
    manifests = ["--manifest-dir", own_tones / "manifests"]
    on_cpu = kmeans("--teacher", teacher, *manifests, *FP32_ON_CPU)
    expected = read_labels(own_tones, folder)
    shutil.rmtree(folder / "train")
    monkeypatch.delattr("kmeans.codebook.nearest_centres")
    with as_on_a_gpu():
        on_device = kmeans("--step", "label", *manifests, "--precision", "fp32", "--device", device)
    assert on_device["frames"] == on_cpu["frames"] and on_device["shards_labelled"] == 1
    found = read_labels(own_tones, folder)
    assert np.mean(np.concatenate([np.equal(found[cut], expected[cut]) for cut in expected])) > 0.995


def test_the_device_marks_features_that_are_not_finite(tmp_path, device):
    save_teacher(tmp_path / "t.pt", spoil=True)
    with as_on_a_gpu():
        extractor = open_extractor(KmeansSettings(teacher=str(tmp_path / "t.pt"), device=device))
    search = extractor.label_on_gpu(np.eye(extractor.width, dtype=np.float32))
    assert np.isnan(search([np.ones(8000, np.float32)])[0]).all()


def test_no_worker_is_forked_once_cuda_is_in_use(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert count_workers(4) == 1
