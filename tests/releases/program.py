"""A user's program, written from the manual of release fd4b613. Add to it for a later release; change nothing.

Run in a release's folder, it prints what that release's checkpoints give through the public Python functions.
"""

import json
from pathlib import Path

import soundfile
import torch

import zipssl
from zipcore.errors import UserError

PRETRAINED, FINETUNED = "finished/pretrain/pretrain.pt", "finished/finetune/finetune.pt"
CLIP = "corpus/dev/dev00.flac"
SEARCHES = [
    {},
    {"head": "ctc", "blank_penalty": 0.5},
    {"head": "attention"},
    {"decoding_method": "prefix_beam_search", "beam_size": 8},
    {"decoding_method": "modified_beam_search", "avg": 1, "device": "cpu"},
    {"decoding_method": "attention_rescoring", "attention_scale": 0.5},
]


def transcripts():
    samples, rate = soundfile.read(CLIP, dtype="float32")
    found = []
    for search in SEARCHES:
        recognizer = zipssl.load_recognizer(FINETUNED, **search)
        transcript = recognizer.recognize(Path(CLIP))
        found.append(
            {
                "file": recognizer.transcribe(CLIP),
                "array": recognizer.transcribe(samples),
                "tensor at 32 kHz": recognizer.transcribe(torch.tensor(samples.repeat(2)), sample_rate=2 * rate),
                "words": [[word.word, word.start, word.end] for word in transcript.words],
            }
        )
    return found


def features():
    """Every fifth frame of a clip and of a shorter, padded copy, by checkpoint and layer."""
    samples = torch.tensor(soundfile.read(CLIP, dtype="float32")[0])
    found = {}
    for path in (PRETRAINED, FINETUNED):
        encoder = zipssl.load_encoder(path)
        assert isinstance(encoder, torch.nn.Module) and not encoder.training
        for layer in (None, 0, encoder.num_layers):
            frames, lengths = encoder(samples.expand(2, -1), torch.tensor([len(samples), 9000]), layer=layer)
            assert layer is not None or frames.shape[2] == encoder.output_dim
            kept = frames.detach()[:, ::5].double().round(decimals=5)
            found[f"{path}, layer {layer}"] = {"frames": kept.flatten().tolist(), "lengths": lengths.tolist()}
        frames.sum().backward()
        assert any(weight.grad is not None and weight.grad.any() for weight in encoder.parameters())
    return found


def refusals():
    """The mistakes that raise `zipcore.errors.UserError`."""
    mistakes = {
        "no file": lambda: zipssl.load_encoder("absent.pt"),
        "no such layer": lambda: zipssl.load_encoder(PRETRAINED)(torch.zeros(1, 8000), layer=99),
        "integer samples": lambda: zipssl.load_encoder(PRETRAINED)(torch.zeros(1, 8000, dtype=torch.int16)),
        "not fine-tuned": lambda: zipssl.load_recognizer(PRETRAINED),
        "no such setting": lambda: zipssl.load_recognizer(FINETUNED, beam=4),
        "no audio": lambda: zipssl.load_recognizer(FINETUNED).transcribe("absent.flac"),
    }
    refused = []
    for name, mistake in mistakes.items():
        try:
            mistake()
        except UserError as error:
            assert error.cause and error.remedy
            refused.append(name)
    return refused


if __name__ == "__main__":
    print(json.dumps({"transcripts": transcripts(), "features": features(), "refusals": refusals()}))
