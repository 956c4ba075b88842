"""icefall's reference vectors, through the loaders that users call."""

import pytest
import torch
from torch.nn import functional

import zipssl
from tests.finetune import icefall
from zipssl.asr.config import HeadSettings
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.asr.heads.transducer import NO_TOKEN
from zipssl.asr.loading import load_model
from zipssl.asr.model import AsrModel
from zipssl.asr.onnx.streaming import StepGraph
from zipssl.asr.search.transducer import TransducerSearch
from zipssl.audio.fbank import fbank
from zipssl.models.chunking import Chunking
from zipssl.models.pretrained import read_encoder
from zipssl.models.zipformer.config import ZipformerConfig
from zipssl.models.zipformer.steps import ZipformerSteps

FBANK_ROUNDING = 5e-3  # `x` is an input. In its quietest bins it is itself 2e-3 from a filterbank in float64.


def close(found, wanted, tolerance=1e-4):
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


def loaded(vectors, tmp_path_factory, name):
    arrays = vectors(name)
    path = icefall.write_repo(tmp_path_factory.mktemp(name), arrays, attention_decoder_num_heads=2)
    return arrays, path, load_model(path).model


@pytest.fixture(scope="module")
def offline(vectors, tmp_path_factory):
    return loaded(vectors, tmp_path_factory, "icefall_asr")


@pytest.fixture(scope="module")
def causal(vectors, tmp_path_factory):
    return loaded(vectors, tmp_path_factory, "icefall_streaming")


def encode(model, x, chunking=None, **options):
    return model.encoder.with_chunking(chunking or model.encoder.chunking)(
        x[None], torch.tensor([len(x)]), **options
    ).frames[0]


def test_the_sizes_are_read_from_the_weights(offline, causal):
    for (_, _, model), is_causal in ((offline, False), (causal, True)):
        expected = {
            "downsampling_factor": (1, 2, 4, 8, 4, 2),
            "num_encoder_layers": (1, 2, 1, 1, 1, 1),
            "encoder_dim": (16, 20, 24, 32, 28, 12),
            "feedforward_dim": (20, 24, 32, 40, 28, 16),
            "num_heads": (2, 2, 2, 4, 3, 2),
            "cnn_module_kernel": (7, 7, 5, 3, 5, 9),
            "causal": is_causal,
        }
        assert expected.items() <= vars(model.encoder.config).items()
        assert model.heads.names == ("transducer", "ctc", "attention")[: 3 - is_causal]


@pytest.mark.parametrize("fast", [False, True])
def test_the_encoder(offline, fast):
    arrays, path, model = offline
    model.encoder.fast_path, seen = fast, {}
    close(torch.from_numpy(fbank(arrays["wav"].numpy() / 32768)), arrays["x"], FBANK_ROUNDING)
    close(encode(model, arrays["x"], layer=0), arrays["embed_out"])
    for index, layer in enumerate((1, 3, 4, 5, 6, 7)):
        close(encode(model, arrays["x"], layer=layer), arrays[f"stack{index}"])
    with model.encoder.frontend.out.register_forward_pre_hook(lambda _, inputs: seen.update(maps=inputs[0])):
        close(encode(model, arrays["x"]), arrays["out"])
    close(seen["maps"][0, :43].unflatten(1, (128, 19)).transpose(0, 1)[:4], arrays["convnext_out"])
    close(zipssl.load_encoder(path)(arrays["wav"] / 32768)[0][0].detach(), arrays["out"], 5e-4)


def test_padding_changes_nothing(offline):
    arrays, _, model = offline
    lengths = torch.tensor([94, int(arrays["short/length"]), 8, 0])
    frames, lengths, _ = model.encoder(arrays["x"].expand(4, -1, -1), lengths)
    assert lengths.tolist() == [22, 14, 0, 0] and frames.isfinite().all()
    close(frames[0], arrays["out"])
    close(frames[1, :14], arrays["short/out"])


def test_the_heads(offline):
    arrays, path, model = offline
    out, tokens, head = arrays["out"], arrays["tokens"].long()[None], model.transducer
    close(model.ctc(out), arrays["ctc_log_probs"])
    predicted = head.decoder(functional.pad(functional.pad(tokens, (1, 0)), (1, 0), value=NO_TOKEN))[0]
    close(predicted, arrays["decoder_out"])
    close(head.join(head.encoder_proj(out)[:, None] + head.decoder_proj(predicted)), arrays["joiner_logits"])
    close(head.simple_am_proj(out), arrays["simple_am"])
    close(head.simple_lm_proj(predicted), arrays["simple_lm"])
    logits = model.attention(out[None], Targets(tokens, torch.tensor([5]), torch.tensor([22])))[0]
    close(logits[:, [1, 0, *range(2, 13)]], arrays["attention_logits"])  # our end mark is 0, and icefall's 1
    assert zipssl.load_recognizer(path).transcribe(arrays["wav"]) == icefall.text_of(arrays["greedy"])


def test_the_masked_pass_of_a_causal_model(causal):
    arrays, _, model = causal
    close(torch.from_numpy(fbank(arrays["wav"].numpy() / 32768)), arrays["x"], FBANK_ROUNDING)
    close(encode(model, arrays["x"], layer=0), arrays["embed_out"])
    close(encode(model, arrays["x"]), arrays["call_lall/masked"])
    for name, chunking in {"c16_l32": (16, 32), "c8_l24": (8, 24), "c16_l40": (16, 40), "c16_lall": (16, -1)}.items():
        close(encode(model, arrays["x"], Chunking(*chunking)), arrays[f"{name}/masked"])
    close(encode(model, arrays["x"][:29], Chunking(16, 32)), arrays["c16_l32/short"])


@pytest.mark.parametrize(("size", "left"), [(16, 32), (8, 24), (16, 40)])
def test_the_steps_of_a_causal_model_and_their_state_as_exported(causal, size, left):
    arrays, _, model = causal
    encoder, prefix, outputs = model.encoder, f"c{size}_l{left}", []
    # `in_steps` would round 40 frames down to whole chunks, as the masked pass does. icefall's steps do not.
    steps = ZipformerSteps(encoder.config, encoder.frontend, encoder.stacks, encoder.join_outputs, Chunking(size, left))
    step = StepGraph(steps)
    _, *state = step.first_inputs(1).values()
    for count, window in enumerate(arrays["x"].unfold(0, steps.window, steps.shift).mT, start=1):
        frames, state = step(window[None], state)
        outputs.append(frames)
        if left == 32 and count in (1, 3):
            close([each.float() for each in state], [arrays[f"{prefix}/state{count}/{i}"].float() for i in range(44)])
    close((frames := torch.cat(outputs, dim=1))[0], arrays[f"{prefix}/streamed"])
    if left == 32:
        close(model.ctc(frames[0]), arrays["c16_l32/ctc_log_probs"])
        search = TransducerSearch(model.transducer, 2)
        emitted, _ = search.greedy_emissions(search.start().prefixes, frames, torch.tensor([40]))
        assert emitted[emitted > 0].tolist() == arrays["c16_l32/greedy"].tolist()


def test_the_flags_of_a_training_checkpoint_are_preferred(causal, tmp_path):
    flags = {"num_heads": "1,1,1,2,3,1", "chunk_size": "32,64", "left_context_frames": "128,-1"}
    state = {f"module.{key}": tensor for key, tensor in icefall.weights_of(causal[0]).items()}
    torch.save({"model": state, **flags, "exp_dir": tmp_path}, tmp_path / "epoch-3.pt")
    config = read_encoder(tmp_path / "epoch-3.pt", (2, 2, 2, 4, 3, 2)).config
    assert (config.chunk_size, config.left_context_frames, config.pos_head_dim) == ((32, 64), (128, -1), 4)
    with pytest.raises(zipssl.UserError, match="another shape"):
        read_encoder(tmp_path / "epoch-3.pt")


@pytest.mark.parametrize(("causal", "published"), [(False, 65_549_011), (True, 66_110_931)])
def test_the_medium_model_has_the_published_number_of_parameters(causal, published):
    widths = (192, 256, 384, 512, 384, 256)
    config = ZipformerConfig(frontend="conv2d", encoder_dim=widths, output_downsampling_factor=2, causal=causal)
    with torch.device("meta"):
        model = AsrModel(config, HeadSettings(use_transducer=True), 500)
    unused_scales = sum(width * layers for width, layers in zip(widths, config.num_encoder_layers, strict=True))
    assert sum(each.numel() for each in model.parameters()) - len(model.encoder.mask_emb) + unused_scales == published
