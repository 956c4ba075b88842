"""`python -m tests.reference.record`: write the .npz files of this folder. It runs no model code of ours.

The encoder, ScaledAdam and Eden are those of the authors' `zipformer` package, which this installs apart from the
project. The convolutions are transformers' HuBERT's. The loss that joins them is k2SSL's, written out below.
"""

import json
import re

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import HubertConfig
from transformers.models.hubert.modeling_hubert import HubertFeatureEncoder

from scripts.benchmarks import peer
from tests.reference.stored import FOLDER, OPTIMIZER_STEPS, STEPS_BETWEEN_RECORDS, optimizer_problem

SIZES = {
    "downsampling_factor": (1, 4, 2),
    "num_encoder_layers": (1, 2, 1),
    "encoder_dim": (8, 12, 10),
    "encoder_unmasked_dim": (8, 8, 8),
    "feedforward_dim": (8, 12, 16),
    "num_heads": (2, 3, 1),
    "cnn_module_kernel": (7, 3, 5),
    "query_head_dim": 3,
    "value_head_dim": 2,
    "pos_dim": 6,
}
EXTRACTOR_DIM, NUM_CLASSES = 6, 7
NUM_FRAMES = (37, 22)  # of two utterances; neither divides by every stack's factor
LOGIT_TEMP, PENALTY_WEIGHT, FEATURE_GRAD_MULT, UNMASKED_WEIGHT = 0.1, 10.0, 0.1, 0.5


class K2sslModel(nn.Module):
    """It takes one utterance at a time, since the authors' encoder reads padding."""

    def __init__(self):
        super().__init__()
        self.feature_extractor = HubertFeatureEncoder(HubertConfig(conv_dim=[EXTRACTOR_DIM] * 7))
        self.layer_norm = nn.LayerNorm(EXTRACTOR_DIM)
        self.post_extract_proj = nn.Linear(EXTRACTOR_DIM, SIZES["encoder_dim"][0])
        self.mask_emb = nn.Parameter(torch.rand(SIZES["encoder_dim"][0]))
        self.encoder = peer.load("zipformer", "cpu").Zipformer(**SIZES)
        self.final_proj = nn.Linear(max(SIZES["encoder_dim"]), NUM_CLASSES)
        # These change gradients at random, in eval mode too.
        for module in list(self.encoder.modules()):
            for name, child in module.named_children():
                if type(child).__name__ in ("Balancer", "Whiten"):
                    setattr(module, name, nn.Identity())
        with torch.no_grad():  # no weight stays at a value, such as zero, that could hide a mistake
            for weight in self.parameters():
                weight += 0.2 * torch.randn_like(weight)

    def encode(self, frames):
        return self.encoder(frames[:, None], torch.tensor([len(frames)]))[0][:, 0]

    def loss(self, samples, frame_mask, channel_mask, labels, unmasked_weight):
        """The loss, the masked frames' cross-entropy, and how many of them are predicted correctly."""
        features = self.feature_extractor(samples[None])[0].T
        features.register_hook(lambda grad: FEATURE_GRAD_MULT * grad)
        frames = torch.where(frame_mask[:, None], self.mask_emb, self.post_extract_proj(self.layer_norm(features)))
        logits = self.final_proj(self.encode(frames * ~channel_mask)) / LOGIT_TEMP
        masked, unmasked = (
            functional.cross_entropy(logits[rows], labels[rows], reduction="sum") for rows in (frame_mask, ~frame_mask)
        )
        num_scored = len(labels) if unmasked_weight else frame_mask.sum()
        loss = masked + unmasked_weight * unmasked + PENALTY_WEIGHT * num_scored * features.square().mean()
        return torch.stack([loss, masked, (logits.argmax(1) == labels)[frame_mask].sum()])


def record_model():
    torch.manual_seed(0)
    model = K2sslModel().eval()
    weights = {_k2ssl_name(name): weight for name, weight in model.named_parameters()}

    def gradients(loss):
        for weight in weights.values():
            weight.grad = None
        loss.backward()
        return _flat(torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights.values())

    arrays = {"weights/": _flat(weights.values())}
    first_layer = []
    with model.encoder.encoders[0].layers[0].register_forward_hook(lambda *call: first_layer.append(call[2][:, 0])):
        inputs = [torch.randn(count, SIZES["encoder_dim"][0], requires_grad=True) for count in NUM_FRAMES]
        outputs = [model.encode(frames) for frames in inputs]
    output_grads = [torch.randn_like(output) for output in outputs]
    arrays["encoder/grads/"] = gradients((torch.cat(outputs) * torch.cat(output_grads)).sum())
    arrays |= _padded("encoder", inputs=inputs, input_grads=[frames.grad for frames in inputs], first_layer=first_layer)
    arrays |= _padded("encoder", outputs=outputs, output_grads=output_grads)
    arrays["encoder/lengths"] = torch.tensor(NUM_FRAMES)

    model.encoder.downsample_output = nn.Identity()  # pretraining stays at 50 Hz, which the package does not offer
    batch = {
        "inputs": [(0.3 * torch.randn(320 * count + 100)).half().float() for count in NUM_FRAMES],
        "frame_mask": [torch.rand(count) < 0.5 for count in NUM_FRAMES],
        "channel_mask": [torch.arange(SIZES["encoder_dim"][0]) == row + 2 for row in range(len(NUM_FRAMES))],
        "labels": [torch.randint(NUM_CLASSES, (count,)) for count in NUM_FRAMES],
    }
    arrays |= _padded("loss", **batch)
    arrays["loss/input_lengths"] = torch.tensor([len(samples) for samples in batch["inputs"]])
    for weight in (0.0, UNMASKED_WEIGHT):
        sums = sum(model.loss(*utterance, weight) for utterance in zip(*batch.values(), strict=True))
        arrays |= {f"loss/{weight}/sums": sums, f"loss/{weight}/grads/": gradients(sums[0])}
    _save("k2ssl", arrays, shapes=json.dumps({name: list(weight.shape) for name, weight in weights.items()}))


def record_optimizer():
    optim, (values, gradients) = peer.load("optim", "cpu"), optimizer_problem()
    weights = {name: nn.Parameter(value) for name, value in values.items()}
    optimizer = optim.ScaledAdam(list(weights.items()), lr=0.045, clipping_scale=2.0)
    optimizer.show_dominant_parameters = False
    eden = optim.Eden(optimizer, lr_batches=75, lr_epochs=3.5, warmup_batches=20, warmup_start=0.1)
    rates, path = [], {name: [] for name in weights}
    for step in range(OPTIMIZER_STEPS):
        eden.step_epoch(step // 50)
        eden.step_batch(step + 1)
        rates.append(eden.get_last_lr()[0])
        for name, grad in gradients(step, weights).items():
            weights[name].grad = grad
        optimizer.step()
        if (step + 1) % STEPS_BETWEEN_RECORDS == 0:
            for name, weight in weights.items():
                path[name].append(weight.detach().clone())
    _save("scaled_adam", {"lr": torch.tensor(rates), **{name: torch.stack(each) for name, each in path.items()}})


def _k2ssl_name(name):
    name = re.sub(r"(conv_layers\.\d)\.conv\.", r"\1.0.", name)
    return re.sub(r"(conv_layers\.\d)\.layer_norm\.", r"\1.2.", name)


def _flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def _padded(prefix, **rows):
    return {f"{prefix}/{name}": nn.utils.rnn.pad_sequence(each, batch_first=True) for name, each in rows.items()}


def _save(name, tensors, **texts):
    arrays = {key: tensor.detach().numpy() for key, tensor in tensors.items()}
    np.savez_compressed(FOLDER / f"{name}.npz", **arrays, **texts)


if __name__ == "__main__":
    peer.install()
    record_model()
    record_optimizer()
