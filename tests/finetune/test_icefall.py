"""icefall's checkpoints in each command, and the files that are refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import zipssl
from finetune.decode import COMMAND as DECODE
from finetune.train import COMMAND as FINETUNE
from finetune.transcribe import COMMAND as TRANSCRIBE
from kmeans.command import COMMAND as KMEANS
from kmeans.settings import KmeansSettings
from kmeans.teacher import checkpoint_extractor
from tests.finetune import icefall
from tests.models.test_pretrained import Touches
from tests.support import refusal, succeeding
from tests.train.kit import QUIET
from zipssl.asr.loading import load_model
from zipssl.asr.tokens import SentencePieceTokenizer, read_model_tokens
from zipssl.checkpoint import load_checkpoint
from zipssl.models.pretrained import read_encoder
from zipssl.pretrain.command import COMMAND as PRETRAIN

SHORT = [*QUIET.split(), "--batch-duration", 3, "--num-updates", 2]


@pytest.fixture(scope="module")
def arrays(vectors):
    return icefall.first_stack(vectors("icefall_asr"))


@pytest.fixture
def model(arrays, tmp_path):
    return icefall.write_repo(tmp_path / "repo", arrays, num_heads="2", attention_decoder_num_heads=2)


@pytest.fixture
def finetune(tunes, tmp_path):
    def run(init, *flags, outcome=succeeding):
        words = ["--init", init] if init else []
        return outcome(FINETUNE.main, "--manifest-dir", tunes, "--exp-dir", tmp_path / "run", *words, *SHORT, *flags)

    return run


def first_weights(tmp_path):
    return load_checkpoint(tmp_path / "run/checkpoints/update-000000000.pt").model


def tokens_file(model):
    return model.parents[1] / "data/lang_bpe_13/tokens.txt"


def test_a_bare_published_file_transcribes_as_icefall_does(vectors, tmp_path):
    path = icefall.write_repo(tmp_path, whole := vectors("icefall_asr"))
    outcome = succeeding(TRANSCRIBE.main, "--checkpoint", path, tmp_path / "test.wav", "--json")
    assert outcome.result["files"][0]["text"] == icefall.text_of(whole["greedy"])
    assert "Taking 2,2,2,4,3,2" in outcome.messages and "It is left out" in outcome.messages


@pytest.mark.parametrize("head", ["transducer", "ctc", "attention"])
def test_each_head_decodes_against_references_in_its_own_case(model, tunes, head):
    result = succeeding(DECODE.main, "--checkpoint", model, "--manifest-dir", tunes, "--head", head, "--json").result
    rows = [json.loads(line) for line in Path(result["results_file"]).read_text().splitlines()]
    assert len(rows) == 5 and all(row["reference"].isupper() for row in rows)


@pytest.mark.parametrize("method", ["greedy_search", "attention_rescoring"])
def test_audio_too_short_for_a_frame_has_no_text(model, method):
    recognizer = zipssl.load_recognizer(model, decoding_method=method)
    noise = np.random.default_rng(0).normal(0, 0.1, 4000).astype(np.float32)
    alone = [recognizer.transcribe(noise[:length]) for length in (1000, 4000)]
    assert alone[0] == "" and [each.text for each in recognizer.recognize_all([[noise[:1000]], [noise]])] == alone


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_tokens_are_found_beside_it_or_given(model, tmp_path, encoding):
    moved = tmp_path / "elsewhere.txt"
    moved.write_bytes(icefall.TABLE.replace("\n", "\r\n").encode(encoding))
    tokens_file(model).write_text("<blk> 0\na 1\n")
    words = ["--checkpoint", model, model.parents[1] / "test.wav"]
    assert "has 2 tokens" in refusal(TRANSCRIBE.main, *words)
    given = succeeding(TRANSCRIBE.main, *words, "--tokens", moved).output
    assert zipssl.load_recognizer(model, lang_dir=moved).tokenizer.symbols == tuple(icefall.SYMBOLS)
    moved.rename(model.with_name("tokens.txt"))
    assert succeeding(TRANSCRIBE.main, *words).output == given


def test_a_recipes_tokens_are_found_from_a_folder_beside_exp(model, monkeypatch):
    (elsewhere := model.parents[1] / "zipformer/scripts").mkdir(parents=True)
    model.parent.rename(elsewhere.with_name("exp"))
    monkeypatch.chdir(elsewhere)
    assert load_model(Path("../exp/pretrained.pt")).record.tokenizer.symbols == tuple(icefall.SYMBOLS)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (icefall.TABLE.replace("A", "Z"), "either could be"),
        (icefall.TABLE.replace("<blk>", "Z"), None),
        (icefall.TABLE.replace("#0", "Z"), None),
    ],
)
def test_another_table_of_the_same_size_is_ambiguous(model, table, message):
    (folder := model.parents[1] / "data/lang_char").mkdir()
    (folder / "tokens.txt").write_text(table)
    (folder / "bpe.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    if message:
        with pytest.raises(zipssl.UserError, match=message):
            load_model(model)
    else:
        assert load_model(model).record.tokenizer.symbols == tuple(icefall.SYMBOLS)


@pytest.mark.parametrize("count", [70, 160])  # Chinese has only 64 continuation bytes and 6 leading ones.
def test_byte_level_pieces_are_refused(model, count):
    tokens_file(model).write_text(table := "<blk> 0\n" + "".join(f"{chr(0x100 + n)} {n + 1}\n" for n in range(count)))
    with pytest.raises(zipssl.UserError, match="bbpe"):
        load_model(model)
    tokens_file(model).write_text(f"{table}é {count + 1}\n")  # many European languages
    assert read_model_tokens(tokens_file(model)).vocab_size == count + 2


def test_epochs_are_averaged_as_icefall_does(arrays, model, tmp_path):
    weights = icefall.weights_of(arrays)
    # The running average is 1 after 400 updates and 2 after 1,000, so the mean between them is 8 / 3.
    for epoch, updates, value in ((2, 450, 1.0), (5, 1100, 2.0)):
        average = weights | {"ctc_output.1.bias": torch.full((13,), value)}
        flags = {"batch_idx_train": updates, "average_period": 200, "sampler": Touches(tmp_path / "ran")}
        torch.save({"model": weights, "model_avg": average, **flags}, model.with_name(f"epoch-{epoch}.pt"))
    averaged = load_model(model.with_name("epoch-5.pt"), 3).model
    torch.testing.assert_close(averaged.ctc.output.bias, torch.full((13,), 8 / 3))
    torch.testing.assert_close(averaged.ctc.output.weight, weights["ctc_output.1.weight"])
    assert not (tmp_path / "ran").exists()
    with pytest.raises(zipssl.UserError, match="already an average"):
        load_model(model, 2)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        (["encoder.encoder_embed.conv.0.weight", "encoder.encoders.0.layers.0.self_attn.in_proj.weight"], "stateless7"),
        (
            ["encoder.encoder_embed.conv.0.weight", "encoder.encoder.layers.0.feed_forward_macaron.0.weight"],
            "Conformer",
        ),
        (["encoder.encoder.layers.0.lstm.weight_ih_l0"], "LSTM"),
        (["encoder.encoder.emformer_layers.0.feed_forward_macaron.0.weight"], "Emformer"),
        (["encoder.encoders.0.layers.0.self_attn.qkp_in_proj.weight"], "Zapformer"),
    ],
)
def test_other_networks_are_refused_by_name(keys, name, tmp_path):
    torch.save({"model": dict.fromkeys(keys, torch.zeros(2))}, tmp_path / "old.pt")
    assert name in refusal(DECODE.main, "--checkpoint", tmp_path / "old.pt")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("encoder_embed.out.weight", torch.zeros(16, 128 * 9), "39 to 42 bins"),
        ("encoder_embed.conv.4.bias", None, "frontend.convs.1.bias is missing"),
        ("decoder.embedding.weight", None, "part of a head"),
        ("joiner.decoder_proj.bias", None, "decoder_proj.bias"),
        ("encoder.encoders.0.layers.0.norm.log_scale", torch.tensor(torch.nan), "NaN"),
    ],
)
def test_faulty_weights_are_named(arrays, model, key, value, message):
    torch.save({"model": icefall.weights_of(arrays) | {key: value}}, model)
    assert message in refusal(DECODE.main, "--checkpoint", model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_files_beside_a_checkpoint_are_refused_by_name(tmp_path):
    torch.jit.trace(torch.nn.ReLU(), torch.zeros(1)).save(tmp_path / "jit_script.pt")
    (tmp_path / "encoder.onnx").write_bytes(b"\x08\x07")
    (tmp_path / "pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in {"jit_script.pt": "TorchScript", "encoder.onnx": "ONNX", "pointer.pt": "git lfs pull"}.items():
        assert message in refusal(DECODE.main, "--checkpoint", tmp_path / name)


def test_fine_tuning_keeps_the_heads_and_resumes_without_the_file(model, finetune, tunes, tmp_path):
    texts = ["DO RE MI FA", "DO DO RE", "FA MI DO"] * 20
    tokens_file(model).unlink()
    tokens_file(model).with_name("bpe.model").write_bytes(icefall.subword_model(texts))
    before = load_model(model)
    assert "new: none" in finetune(model).messages
    torch.testing.assert_close(first_weights(tmp_path), dict(before.model.state_dict()), rtol=0, atol=0)
    shutil.rmtree(model.parents[1])
    messages = finetune(None, "--num-updates", 3).messages
    assert "resuming" in messages and "--use-" not in messages
    after = load_model(tmp_path / "run/finetune.pt")
    assert after.record.heads == before.record.heads and after.record.normalisation.case == "upper"
    assert isinstance(after.record.tokenizer, SentencePieceTokenizer)
    assert after.record.tokenizer.symbols == before.record.tokenizer.symbols
    unchanged = [
        name for name, tensor in after.model.state_dict().items() if tensor.equal(first_weights(tmp_path)[name])
    ]
    assert not [name for name in unchanged if "frontend" in name or name.endswith("output.weight")]
    assert "--keep-heads" in finetune(None, "--keep-heads", 0, outcome=refusal)


def test_flags_drop_and_add_heads(arrays, model, finetune, tmp_path):
    torch.save({"model": {k: v for k, v in icefall.weights_of(arrays).items() if "ctc" not in k}}, model)
    messages = finetune(model, "--use-ctc", 1, "--attention-decoder-num-heads", 2, "--use-transducer", 0).messages
    assert "heads: ctc, attention, at 25 Hz" in messages and "new: 2 tensors: ctc." in messages
    assert "longest match" in messages


@pytest.mark.parametrize("reason", ["asked", "cannot spell", "not beside it"])
def test_fine_tuning_with_new_tokens(model, finetune, tmp_path, reason):
    if reason != "asked":
        tokens_file(model).write_text(icefall.TABLE.replace("E", "Z") if reason == "cannot spell" else "<blk> 0\na 1")
        assert reason in finetune(model, "--keep-heads", 1, outcome=refusal)
    messages = finetune(model, *["--tokens", "char"] * (reason == "asked")).messages
    assert ("are not kept" in messages and reason in messages) == (reason != "asked")
    start, encoder = first_weights(tmp_path), read_encoder(model).state
    assert all(torch.equal(start[f"encoder.{name}"], tensor) for name, tensor in encoder.items())
    record = load_model(tmp_path / "run/finetune.pt").record
    assert record.heads.names == ("ctc",) and "e" in record.tokenizer.symbols


def test_sizes_that_do_not_fit_kept_heads_are_refused(model, finetune):
    assert "--joiner-dim 8 does not fit" in finetune(model, "--joiner-dim", 8, outcome=refusal)


def test_a_causal_model_fine_tunes_and_a_plain_one_becomes_causal(vectors, model, finetune, tmp_path):
    causal = icefall.write_repo(tmp_path / "causal", icefall.first_stack(vectors("icefall_streaming")))
    for init, flags in ((causal, []), (model, ["--causal", 1])):
        assert "new: none" in finetune(init, *flags).messages
        assert load_model(tmp_path / "run/finetune.pt").model.encoder.config.causal
        shutil.rmtree(tmp_path / "run")


def test_it_teaches_labels_and_goes_on_pretraining(model, tunes, tmp_path):
    folders = ["--manifest-dir", tunes, "--label-dir", tmp_path / "labels"]
    flags = ["--teacher", model, "--num-clusters", 6, "--num-workers", 0, "--json"]
    assert succeeding(KMEANS.main, *folders, *flags).result["clusters_used"] == 6
    outcome = succeeding(PRETRAIN.main, *folders, "--init", model, "--exp-dir", tmp_path / "run", *SHORT, "--json")
    assert "new: 2 tensors: final_proj" in outcome.messages and np.isfinite(outcome.result["valid_loss"])


def test_a_teachers_frames_keep_their_times(model):
    """The front end uses up 70 ms, which must not shift or shorten the labels."""
    noise = np.random.default_rng(0).normal(0, 0.1, 320).astype(np.float32)
    quiet = np.zeros(16000, np.float32)
    burst = np.concatenate([quiet[:8000], noise, quiet[8320:]])
    extractor = checkpoint_extractor(model, 0, KmeansSettings(device="cpu"))
    frames, shortest = extractor.compute([burst, noise[:100]])
    assert (len(frames), len(shortest)) == (50, 1)
    changed = np.flatnonzero(abs(frames - frames[10]).max(axis=1)[5:-5] > 1e-5) + 5
    assert abs(changed.mean() - 25) <= 0.5
