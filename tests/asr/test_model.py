import itertools
import json
from dataclasses import replace

import pytest
import torch

from tests.finetune.tones import JOINT, TOKENIZER, padded, untrained
from zipssl.asr.config import HeadSettings, min_frames
from zipssl.asr.heads.pruned_loss import Targets
from zipssl.asr.heads.transducer import NO_TOKEN
from zipssl.asr.record import AsrRecord
from zipssl.asr.text import Normalisation
from zipssl.errors import UserError
from zipssl.models import output_layer
from zipssl.models.regularisers import Regularisation

TOKENS = [[2, 3, 3, 4, 2, 5], [], [4], [5, 2, 6, 2, 3, 4, 5, 2, 3, 6]]
LENGTHS = [23, 4, 1, 11]


def losses(model, frames, lengths, tokens, now=None, warmup=0.3):
    return model.losses(frames, torch.tensor(lengths), *padded(tokens), warmup=warmup, regularisation=now)


def test_no_loss_or_gradient_depends_on_the_batch(device):
    model = untrained(replace(JOINT, am_scale=0.1, prune_range=2)).to(device)
    frames = torch.randn(4, 23, 32).to(device).requires_grad_()
    together = losses(model, frames, LENGTHS, TOKENS)
    alone = [losses(model, frames[[row], :length], [length], [TOKENS[row]]) for row, length in enumerate(LENGTHS)]
    summed = {name: sum(each[name] for each in alone) for name in together}
    torch.testing.assert_close(together, summed)
    leaves = [frames, *(tensor for name, tensor in model.named_parameters() if not name.startswith("encoder."))]
    gradients = [torch.autograd.grad(each["loss"], leaves) for each in (together, summed)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_gpus_aligned_sizes_change_no_loss_or_gradient(device, monkeypatch, deterministic):
    model, frames = untrained(replace(JOINT, am_scale=0.1)), torch.randn(4, 23, 32)
    assert TOKENIZER.vocab_size % 8

    def run(device):
        own_frames = frames.to(device, copy=True).requires_grad_()
        sums = losses(model.to(device), own_frames, LENGTHS, TOKENS)
        weights = [tensor for name, tensor in model.named_parameters() if not name.startswith("encoder.")]
        return [tensor.cpu() for tensor in (*sums.values(), *torch.autograd.grad(sums["loss"], [own_frames, *weights]))]

    expected = run("cpu")
    monkeypatch.setattr(output_layer, "CPU_STEP", output_layer.GPU_STEP)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(deterministic)
    try:
        torch.testing.assert_close(run(device), expected, atol=1e-4, rtol=1e-4)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("flags", "warmup", "weights"),
    [
        ({}, 0.0, {"ctc": 1}),
        ({"use_transducer": True}, 0.0, {"simple": 1, "pruned": 0.1}),
        ({"use_transducer": True, "context_size": 1}, 0.5, {"simple": 0.75, "pruned": 0.55}),
        ({"use_transducer": True, "use_ctc": True}, 7.0, {"simple": 0.5, "pruned": 1, "ctc": 0.2}),
        ({"use_attention_decoder": True}, 0.0, {"ctc": 0.2, "attention": 0.8}),
        ({"use_attention_decoder": True, "use_ctc": False}, 0.0, {"attention": 1}),
    ],
)
def test_heads_are_weighted_as_in_icefall(flags, warmup, weights):
    found = losses(untrained(HeadSettings(**flags)), torch.randn(4, 23, 32), LENGTHS, TOKENS, warmup=warmup)
    assert set(found) == {"loss", *(f"{name}_loss" for name in weights)}
    torch.testing.assert_close(found["loss"], sum(weight * found[f"{name}_loss"] for name, weight in weights.items()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dim", [32, 256])
def test_mixed_precision_gives_fp32_losses_near_the_true_ones(dtype, dim, device):
    model, now = untrained(encoder_dim=(dim,)).to(device), Regularisation(0.0, 1)
    frames = torch.randn(4, 23, dim).to(device).requires_grad_()
    with torch.autocast(device, dtype):
        low = losses(model, frames.to(dtype), LENGTHS, TOKENS, now)
    low["loss"].backward()
    torch.testing.assert_close(low, losses(model, frames, LENGTHS, TOKENS, now), rtol=0.02, atol=0)
    assert frames.grad.isfinite().all()


def test_dropout_follows_the_micro_batchs_seed_alone(device):
    model, frames = untrained().to(device), torch.randn(4, 23, 32).to(device)
    first, again, other = (losses(model, frames, LENGTHS, TOKENS, Regularisation(0.0, seed)) for seed in (1, 1, 2))
    assert first == again
    assert first["ctc_loss"] != other["ctc_loss"] and first["attention_loss"] != other["attention_loss"]


@pytest.mark.parametrize("heads", [HeadSettings(), HeadSettings(use_transducer=True, use_attention_decoder=True)])
def test_min_frames_is_exactly_where_the_loss_turns_finite(heads, device):
    model = untrained(heads).to(device)
    for tokens, count in itertools.product([[], [2], [2, 2], [2, 3, 2], [3, 3, 3, 2]], range(1, 8)):
        is_finite = losses(model, torch.randn(1, count, 32).to(device), [count], [tokens])["loss"].isfinite()
        assert is_finite == (count >= min_frames(tokens, heads))


@pytest.mark.parametrize("context_size", [1, 2, 3])
def test_searching_sees_the_probabilities_that_training_does(context_size):
    head = untrained(HeadSettings(use_transducer=True, context_size=context_size)).transducer
    frame, tokens = torch.randn(1, 1, 32), [2, 5, 3]
    history, total = [NO_TOKEN] * (context_size - 1) + [0], 0
    for token in [*tokens, 0]:  # A single frame has a single path.
        summed = head.encoder_proj(frame[0]) + head.predict(torch.tensor([history[-context_size:]]))
        total, history = total + head.join(summed).log_softmax(1)[0, token], [*history, token]
    torch.testing.assert_close(head.losses(frame, Targets(*padded([tokens]), torch.tensor([1])), None)[1][0], -total)


def test_the_attention_decoder_cannot_see_later_tokens():
    head, frames = untrained().attention, torch.randn(1, 9, 32)
    first, second = head(frames, Targets(*padded([[2, 3, 4], [2, 3, 5]]), torch.tensor([9])))
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


def test_the_attention_loss_is_torchs_smoothed_cross_entropy():
    head, arguments = untrained().attention, (torch.randn(1, 9, 32), Targets(*padded([[2, 3, 4]]), torch.tensor([9])))
    wanted = torch.tensor([2, 3, 4, 0])
    expected = torch.nn.functional.cross_entropy(head(*arguments)[0], wanted, reduction="sum", label_smoothing=0.1)
    torch.testing.assert_close(head.loss(*arguments, None, smoothing=0.1)[0], expected)


def test_the_record_is_plain_data_and_forgets_the_back_end():
    stored = AsrRecord(replace(JOINT, transducer_backend="k2"), TOKENIZER, Normalisation("upper"), 3.5, (7,)).to_dict()
    assert list(stored) == ["heads", "tokenizer", "normalisation", "typical_duration_s", "trained_on"]
    assert stored == json.loads(json.dumps(stored))
    record = AsrRecord.from_dict(stored)
    assert record == AsrRecord(JOINT, record.tokenizer, Normalisation("upper"), 3.5, (7,))
    assert record.tokenizer.symbols == TOKENIZER.symbols


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"use_ctc": False}, "Every head is off"),
        ({"lm_scale": 0.6, "am_scale": 0.4}, "add up to 1"),
        ({"use_transducer": True, "decoder_dim": 10}, "multiple of 4"),
        ({"use_attention_decoder": True, "attention_decoder_num_heads": 5}, "cannot have 5 heads"),
    ],
)
def test_impossible_heads_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        untrained(HeadSettings(**flags))
