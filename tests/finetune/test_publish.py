"""Folders that are exported to be published, and models that are named on the hub."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from huggingface_hub import ModelCard as HubCard
from huggingface_hub import constants, errors
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file

import zipssl
from finetune.decode import COMMAND as DECODE
from finetune.export import COMMAND as EXPORT
from finetune.model_card import ModelCard, Score
from finetune.train import COMMAND as FINETUNE
from kmeans.command import COMMAND as KMEANS
from tests.finetune import hub_mock, icefall, tones
from tests.finetune.test_export import no_trace_log  # noqa: F401
from tests.support import refusal, succeeding
from tests.train.kit import QUIET
from zipssl.asr.config import HeadSettings
from zipssl.asr.loading import load_model
from zipssl.checkpoint import load_checkpoint, save_checkpoint
from zipssl.hub import find

PUBLISH = ["--publish", 1, "--onnx", 0]
SHORT = [*QUIET.split(), "--batch-duration", 3, "--num-updates", 1]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(tmp_path):
    return tones.save(tones.untrained(HeadSettings(use_ctc=True, use_transducer=True)), tmp_path / "run/finetune.pt")


@pytest.fixture
def repo(vectors, tmp_path):
    path = icefall.write_repo(tmp_path / "repo", icefall.first_stack(vectors("icefall_asr")), num_heads=2)
    subwords = icefall.subword_model(["DO RE MI FA", "DO DO RE", "FA MI DO"] * 20)
    (tmp_path / "repo/data/lang_bpe_13/tokens.txt").unlink()
    (tmp_path / "repo/data/lang_bpe_13/bpe.model").write_bytes(subwords)
    return path.parents[1]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_mock.serving(tmp_path / "cache", monkeypatch) as server:
        yield server


def publish(checkpoint, *flags, out="out"):
    return succeeding(EXPORT.main, "--checkpoint", checkpoint, "--out", out, *PUBLISH, *flags, "--json")


def assert_same_model(found, wanted):
    torch.testing.assert_close(found.model.state_dict(), wanted.model.state_dict(), rtol=0, atol=0)
    assert found.record.to_dict() == wanted.record.to_dict()
    assert found.model.encoder.config == wanted.model.encoder.config


def card_rates(out="out"):
    results = HubCard.load(Path(out, "README.md")).data.eval_results or []
    return {(each.dataset_name, each.metric_name): each.metric_value for each in results if each.metric_type == "wer"}


def test_the_folder_is_read_back_and_its_card_has_the_measured_scores(model, cuts, tmp_path):
    files = publish(model, "--cuts", cuts, "--license", "apache-2.0").result["files"]
    assert set(files) == {"model.safetensors", "config.json", "tokens.txt", "README.md"}
    assert load_file("out/model.safetensors").keys() == load_checkpoint(model).model.keys()
    for name in ("out", "out/model.safetensors"):
        assert_same_model(load_model(Path(name)), load_model(model))
    for head in ("ctc", "transducer"):
        decoded = succeeding(DECODE.main, "--checkpoint", "out", "--cuts", cuts, "--head", head, "--json").result
        assert card_rates()["dev", f"WER: {head}, greedy search"] == round(decoded["wer"], 2)
    assert HubCard.load("out/README.md").data.license == "apache-2.0"
    assert {path.name for path in Path("out").iterdir()} == set(files)
    assert not any(bytes(tmp_path) in path.read_bytes() for path in Path("out").iterdir())


def test_the_card_quotes_decode_only_for_the_same_weights(model, cuts):
    decoded = succeeding(DECODE.main, "--checkpoint", model, "--cuts", cuts, "--head", "ctc", "--json").result
    publish(model)
    assert card_rates() == {("dev", "WER: ctc, greedy search"): round(decoded["wer"], 2)}
    tones.save(tones.untrained(seed=1), model)
    assert "no scores" in publish(model).messages and not card_rates()


def test_an_icefall_model_is_published_with_onnx_files_that_sherpa_onnx_runs(repo, tunes):
    words = ["--checkpoint", repo / "exp/pretrained.pt", "--cuts", tunes / "cuts_dev.jsonl.gz", "--out", "out"]
    result = succeeding(EXPORT.main, *words, "--publish", "--json").result
    assert {"encoder.int8.onnx", "model.onnx", "model.safetensors", "bpe.model"} <= result["files"].keys()
    for head, trials in result["sherpa_onnx"].items():
        assert trials["fp32"]["same_text"] == 5
        assert card_rates()["dev", f"WER: {head}, int8 ONNX in sherpa-onnx"] == round(trials["int8"]["wer"], 2)
    assert_same_model(load_model(Path("out")), load_model(repo / "exp/pretrained.pt"))


def test_the_card_of_a_causal_model_says_how_much_each_score_heard(causal_checkpoint, cuts, tmp_path):
    model = shutil.copy(causal_checkpoint, tmp_path)
    succeeding(DECODE.main, "--checkpoint", model, "--cuts", cuts, "--head", "ctc", "--chunk-size", 16)
    publish(model, "--cuts", cuts)
    assert {method for _, method in card_rates() if "ctc" in method} == {
        "WER: ctc, greedy search, chunks of 320 ms with 0.32 s of the past",
        "WER: ctc, greedy search, whole utterances",
    }
    assert "--onnx 1" in refusal(EXPORT.main, "--checkpoint", model, *PUBLISH, "--chunk-size", 16)


def test_a_pretrained_encoder_is_published(model, tunes):
    checkpoint = load_checkpoint(model)
    save_checkpoint(model, replace(checkpoint, stage="pretrain", task={"num_classes": 4, "codebook_hash": "a"}))
    publish(model)
    samples = torch.randn(4000)
    assert torch.equal(zipssl.load_encoder("out")(samples)[0], zipssl.load_encoder(model)(samples)[0])
    assert HubCard.load("out/README.md").data.pipeline_tag == "feature-extraction"
    succeeding(FINETUNE.main, "--init", "out", "--manifest-dir", tunes, *SHORT)


@pytest.mark.parametrize("name", ["README.md", "config.json"])
def test_a_users_file_is_never_replaced(model, name):
    publish(model)
    Path("out", name).write_text('{"mine": 1}')
    assert name in refusal(EXPORT.main, "--checkpoint", model, "--out", "out", *PUBLISH)
    assert Path("out", name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize("name", ["model.safetensors", "bpe.model", "config.json"])
@pytest.mark.parametrize("fault", ["cut", "changed"])
def test_a_damaged_folder_is_refused(repo, name, fault):
    publish(repo / "exp/pretrained.pt")
    content = Path("out", name).read_bytes()
    Path("out", name).write_bytes(content[:-9] + (b"" if fault == "cut" else b"\1" * 9))
    with pytest.raises(zipssl.UserError, match=name):
        zipssl.load_recognizer("out")


def test_a_later_format_and_another_toolkits_folder_are_refused(model):
    publish(model)
    config = json.loads(Path("out/config.json").read_text())
    Path("out/config.json").write_text(json.dumps(config | {"format_version": 99}))
    assert "Upgrade" in refusal(DECODE.main, "--checkpoint", "out")
    Path("out/config.json").write_text('{"model_type": "bert"}')
    save_file({"embeddings.weight": torch.zeros(2)}, "out/model.safetensors")
    assert "holds no encoder" in refusal(DECODE.main, "--checkpoint", "out")


@pytest.mark.parametrize(
    "text",
    ["a | b", "<b>x</b> &amp;", "x\n---\n# y: z", "[a](b) ![c](d) www.e.org", "`a` *b* _c_ ~~d~~ \\", "1.5: {é}"],
)
def test_users_text_stays_text_in_the_card(text):
    card = str(ModelCard(text, True, {}, [Score(text, 1, text, 1.0, 2.0)], "tr-TR", text))
    _, header, body = card.split("---\n", 2)
    plain, metadata = " ".join(text.split()), yaml.safe_load(header)
    assert (metadata["license"], metadata["language"]) == (plain, "tr")
    assert metadata["model-index"][0]["results"][0]["dataset"]["name"] == plain
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(body)
    spans = [[(child.type, child.content) for child in block.children] for block in blocks if block.children]
    assert spans.count([("text", plain)]) == 3


def test_every_command_takes_a_name_on_the_hub(hub, repo, tunes, tmp_path):
    hub.repos["team/icefall"] = {"main": repo}
    name, corpus = "hf://team/icefall/exp/pretrained.pt", ["--manifest-dir", tunes]
    assert_same_model(load_model(Path(name)), load_model(repo / "exp/pretrained.pt"))
    assert zipssl.load_encoder(name).output_dim == 16
    decoded = succeeding(DECODE.main, "--checkpoint", name, *corpus, "--json").result
    assert decoded["checkpoint"] == name and decoded["results_file"].startswith("exp/decode/team/icefall/")
    assert "new: none" in succeeding(FINETUNE.main, "--init", name, *corpus, *SHORT).messages
    labelling = [*corpus, "--label-dir", "labels", "--num-workers", 0]
    succeeding(KMEANS.main, *labelling, "--teacher", name, "--step", "dump")
    succeeding(KMEANS.main, *labelling, "--num-clusters", 4, "--step", "fit")
    succeeding(KMEANS.main, *labelling, "--step", "label")
    assert sorted(hub.downloads) == ["data/lang_bpe_13/bpe.model", "exp/pretrained.pt"]
    assert not Path("hf:").exists()


def test_a_published_folder_on_the_hub_by_revision_and_offline(hub, repo, model, monkeypatch):
    publish(repo / "exp/pretrained.pt", out="new")
    publish(model, out="old")
    shutil.copytree("old", "new/earlier")
    shutil.copytree("old", "new/v0.9")
    hub.repos["team/asr-0.1"] = {"main": Path("new").resolve(), "v1": Path("old").resolve()}
    names = {"": "new", "/model.safetensors": "new", "@v1": "old", "/earlier": "old", "/v0.9": "old"}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        for ending, folder in names.items():
            assert_same_model(load_model(Path(f"hf://team/asr-0.1{ending}")), load_model(Path(folder)))
    assert zipssl.load_recognizer("hf://team/asr-0.1").head == "transducer"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://team", "hf://OWNER/REPO/FILE"),
        ("hf://team/asr/../other/a.pt", "hf://OWNER/REPO/FILE"),
        ("hf://team/asr/absent.pt", "cannot fetch hf://team/asr/absent.pt: 404"),
        ("hf://team/absent/a.pt", "Repository Not Found"),
        ("hf://team/asr@v9/a.pt", "Revision Not Found"),
    ],
)
def test_wrong_names_on_the_hub(hub, name, message, tmp_path):
    hub.repos["team/asr"] = {"main": tmp_path}
    assert message in refusal(DECODE.main, "--checkpoint", name)


def test_a_hub_that_does_not_answer_is_told_from_a_missing_file(hub, tmp_path, monkeypatch, capsys):
    hub.repos["team/asr"], name = {"main": tmp_path}, Path("hf://team/asr/tokens.txt")
    assert find(name) is None and not capsys.readouterr().err
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=errors.LocalEntryNotFoundError("down")))
    assert find(name) is None and "does not answer" in capsys.readouterr().err


def test_a_missing_extra_says_what_to_install(model, monkeypatch):
    for module in ("huggingface_hub", "safetensors"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "zipssl[hub]" in refusal(DECODE.main, "--checkpoint", "hf://team/asr/a.pt")
    assert "zipssl[hub]" in refusal(EXPORT.main, "--checkpoint", model, *PUBLISH)
