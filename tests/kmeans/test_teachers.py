import sys
import tracemalloc
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from kmeans.codebook import Codebook
from kmeans.npz import load_npz
from kmeans.settings import KmeansSettings
from kmeans.steps import open_extractor
from tests.kmeans.tones import prepare, read_labels, speak, write_tones
from zipssl.audio.fbank import fbank
from zipssl.audio.input_spec import InputSpec
from zipssl.checkpoint import Checkpoint, save_checkpoint
from zipssl.data.corpus import Corpus
from zipssl.data.waveforms import encoder_inputs
from zipssl.models.config import EncoderConfig
from zipssl.models.encoder import Encoder
from zipssl.models.frontends import FRONTENDS
from zipssl.models.frontends.fbank import FbankFrontend
from zipssl.models.registry import FAMILIES, build_encoder, config_to_dict
from zipssl.models.zipformer.config import ZipformerConfig

CONFIG = ZipformerConfig(
    downsampling_factor=(1, 2),
    num_encoder_layers=(1, 2),
    encoder_dim=(16, 24),
    encoder_unmasked_dim=(16, 16),
    feedforward_dim=(16, 16),
    num_heads=(1, 1),
    cnn_module_kernel=(3, 3),
    extractor_dim=8,
)
FP32_ON_CPU = ["--precision", "fp32", "--device", "cpu"]


def save_teacher(path, config=CONFIG, seed=0, spoil=False):
    torch.manual_seed(seed)
    encoder = build_encoder(config).eval()
    if spoil:
        encoder.frontend.projection.bias.data[0] = torch.nan
    model = {f"encoder.{name}": tensor for name, tensor in encoder.state_dict().items()}
    save_checkpoint(path, Checkpoint("pretrain", model, config_to_dict(config), {}))
    return encoder


def features_of(teacher, layer, samples, precision="fp32"):
    settings = KmeansSettings(teacher=str(teacher), layer=layer, precision=precision, device="cpu")
    return open_extractor(settings).compute([samples])[0]


@pytest.mark.parametrize(
    ("changes", "layer"), [({}, 0), ({"frontend": "waveform"}, 2), ({"output_downsampling_factor": 2}, 3)]
)
def test_batched_labels_equal_those_of_each_cut_alone(kmeans, tones, folder, tmp_path, changes, layer):
    encoder = save_teacher(tmp_path / "t.pt", replace(CONFIG, **changes))
    result = kmeans("--teacher", tmp_path / "t.pt", "--layer", layer, *FP32_ON_CPU)
    assert (result["layer"], result["rate_hz"]) == (layer, 50)
    corpus, codebook = Corpus.of_split(tones / "manifests", "dev"), load_npz(folder / "codebook.npz", Codebook)
    for row, labels in enumerate(read_labels(tones, folder, "dev").values()):
        samples = corpus.load_audio(row)
        inputs = torch.from_numpy(samples if "frontend" in changes else fbank(samples))[None]
        with torch.no_grad():
            frames = encoder(inputs, torch.tensor([inputs.shape[1]]), layer=layer).frames[0].numpy()
        assert np.mean(codebook.assign(frames - frames.mean(axis=0)) == labels) > 0.98


@dataclass(frozen=True)
class TanhConfig(EncoderConfig):
    family = "tanh"
    input_dim = output_dim = 8
    num_layers = 1

    def layer_dim(self, layer):
        return 8

    def layer_flops_per_frame(self):
        return 8


class TanhEncoder(Encoder):
    def encode(self, x, lengths, apply_masks, regularisation, layer):
        return x.tanh(), lengths


@pytest.mark.parametrize(("hop", "rate_hz", "repeats"), [(640, 25, 1), (1280, 25, 2), (1120, 100, 7)])
def test_a_teacher_of_another_family_and_rate(kmeans, tones, folder, tmp_path, monkeypatch, hop, rate_hz, repeats):
    class SlowFrontend(FbankFrontend):
        spec = InputSpec(takes_fbank=True, hop_samples=hop, window_samples=hop + 240)

    monkeypatch.setitem(FRONTENDS, "slow", SlowFrontend)
    monkeypatch.setitem(FAMILIES, "tanh", TanhEncoder)
    monkeypatch.setattr(TanhEncoder, "presets", {"base": TanhConfig()}, raising=False)
    encoder = save_teacher(tmp_path / "t.pt", TanhConfig(frontend="slow"))
    result = kmeans("--teacher", tmp_path / "t.pt", *FP32_ON_CPU)
    assert (result["features"], result["rate_hz"]) == ("tanh", rate_hz)
    corpus, codebook = Corpus.of_split(tones / "manifests", "dev"), load_npz(folder / "codebook.npz", Codebook)
    whole = list(read_labels(tones, folder, "dev").values())
    for row, labels in enumerate(whole):
        with torch.no_grad():
            frames = encoder(*encoder_inputs([corpus.load_audio(row)], SlowFrontend.spec)).frames[0].numpy()
        assert abs(len(labels) - corpus.num_samples[row] / 16000 * rate_hz) <= 1
        frames = np.pad(frames.repeat(repeats, axis=0), [(0, repeats), (0, 0)], mode="edge")[: len(labels)]
        assert np.mean(codebook.assign(frames - frames.mean(axis=0)) == labels) > 0.95
    assert len(features_of(tmp_path / "t.pt", 1, np.ones(400, np.float32))) >= 1

    monkeypatch.setattr("kmeans.features.MAX_CHUNK_SAMPLES", 7000)
    kmeans("--teacher", tmp_path / "t.pt", "--label-dir", tmp_path / "chunked", *FP32_ON_CPU)
    assert list(map(len, read_labels(tones, tmp_path / "chunked", "dev").values())) == list(map(len, whole))


def test_bf16_is_close_to_fp32(tmp_path):
    save_teacher(tmp_path / "t.pt")
    samples = speak([0, 1, 2], np.random.default_rng(0))
    exact, quick = (features_of(tmp_path / "t.pt", 3, samples, precision) for precision in ("fp32", "bf16"))
    assert 0 < np.linalg.norm(quick - exact) < 0.05 * np.linalg.norm(exact)


def test_a_teacher_may_move_but_not_change(kmeans, refused, tmp_path, small_shards):
    old, new = tmp_path / "old.pt", tmp_path / "new.pt"
    save_teacher(old)
    kmeans("--step", "dump", "--teacher", old, "--layer", 2)
    kmeans("--step", "fit", "--num-clusters", 12)
    assert kmeans("--step", "label", "--num-workers", 2, "--device", "cpu")["layer"] == 2
    assert "not from layer 1" in refused("--teacher", old, "--layer", 1)
    old.rename(new)
    assert kmeans("--teacher", new, "--layer", 2)["shards_labelled"] == 0
    save_teacher(old, seed=1)
    assert "other weights" in refused("--step", "label")


def test_a_faulty_teacher_gives_one_message(refused, tmp_path, monkeypatch):
    path = tmp_path / "t.pt"
    assert "no checkpoint at" in refused("--teacher", "exp/absent.pt")
    path.write_text("not a model")
    assert "not a checkpoint" in refused("--teacher", path)
    save_teacher(path, spoil=True)
    assert "from 0 to 3" in refused("--teacher", path, "--layer", 4)
    assert "NaN or infinite features for cut train" in refused("--teacher", path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in refused("--teacher", "someone/model")


def test_features_of_ten_times_the_budget_stay_within_it(kmeans, tmp_path):
    """numpy reports its arrays to tracemalloc. torch does not, and a teacher's own memory is not in the budget."""
    write_tones(tmp_path / "train", 280, seed=0, repeats=6)
    write_tones(tmp_path / "dev", 1, seed=1)
    prepare(tmp_path)
    save_teacher(tmp_path / "t.pt", replace(CONFIG, encoder_dim=(1024, 24)))
    flags = ["--teacher", tmp_path / "t.pt", "--layer", 0, "--memory-budget-mb", 32, "--num-workers", 1]
    kmeans(*flags, "--label-dir", tmp_path / "imports")
    tracemalloc.start()
    try:
        result = kmeans(*flags, "--manifest-dir", tmp_path / "manifests")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 32e6 < result["frames"] * 1024 * 4 / 10


@pytest.mark.parametrize("kind", ["wav2vec2", "whisper"])
def test_a_hugging_face_layer_equals_its_hidden_state(kmeans, refused, tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    if kind == "wav2vec2":
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "conv_dim": [8] * 7}
        config = transformers.Wav2Vec2Config(num_hidden_layers=3, do_stable_layer_norm=True, **sizes)
        model, preprocess = transformers.Wav2Vec2ForCTC(config).eval(), transformers.Wav2Vec2FeatureExtractor()
        encoder = model.wav2vec2
    else:
        sizes = {"d_model": 12, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_layers": 1}
        config = transformers.WhisperConfig(encoder_layers=3, encoder_attention_heads=1, **sizes)
        model, preprocess = transformers.WhisperModel(config).eval(), transformers.WhisperFeatureExtractor()
        encoder = model.encoder
    teacher = tmp_path / kind
    model.save_pretrained(teacher)
    preprocess.save_pretrained(teacher)
    samples = speak([0, 1, 2], np.random.default_rng(0))
    with torch.no_grad():
        states = encoder(**preprocess(samples, sampling_rate=16000, return_tensors="pt"), output_hidden_states=True)
    np.testing.assert_allclose(features_of(teacher, 2, samples), states.hidden_states[2][0, :30], atol=1e-5)
    assert "from 1 to 3" in refused("--teacher", teacher, "--layer", 4)
    if kind == "wav2vec2":
        assert kmeans("--teacher", teacher)["layer"] == 2
        assert kmeans("--step", "label")["shards_labelled"] == 0
    (teacher / "model.safetensors").write_bytes(b"cut short")
    assert "cannot load" in refused("--teacher", teacher)
