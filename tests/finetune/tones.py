"""A synthetic language in which each token is a tone. A small model learns it in seconds, and its times are known.

Each kind of processor trains other weights, so tests read stored ones. `python -m tests.finetune.tones` writes them.
"""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch.nn.utils.rnn import pad_sequence

from zipssl.asr.config import HeadSettings
from zipssl.asr.model import AsrModel
from zipssl.asr.record import AsrRecord
from zipssl.asr.text import Normalisation
from zipssl.asr.tokens import build_tokenizer
from zipssl.checkpoint import Checkpoint, save_checkpoint
from zipssl.data.waveforms import encoder_inputs
from zipssl.models.registry import config_to_dict
from zipssl.models.zipformer.config import ZipformerConfig

# The last letter would make sherpa-onnx take the token table for byte-level BPE.
PITCH_HZ = {"▁": 5000, "a": 400, "b": 900, "c": 1700, "ƒ": 2900}
WORDS = ["ab", "ba", "cab", "ƒa", "bcƒ", "c"]
LETTER_S, GAP_S = 0.12, 0.16
TOKENIZER = build_tokenizer(WORDS)
JOINT = HeadSettings(use_ctc=True, use_transducer=True, use_attention_decoder=True, attention_decoder_num_layers=1)
CONFIG = ZipformerConfig(
    downsampling_factor=(2,),
    num_encoder_layers=(1,),
    encoder_dim=(32,),
    encoder_unmasked_dim=(32,),
    feedforward_dim=(32,),
    num_heads=(2,),
    cnn_module_kernel=(7,),
    query_head_dim=8,
    value_head_dim=8,
    pos_dim=8,
    extractor_dim=8,
    output_downsampling_factor=2,
)
TRAINED = {"whole": CONFIG, "causal": replace(CONFIG, causal=True, chunk_size=(8,), left_context_frames=(16,))}
TRAINED_DIR = Path(__file__).with_name("trained")


def sentence(generator, num_words=None):
    return " ".join(generator.choice(WORDS, num_words or generator.integers(1, 4)))


def speak(text, rate=16000):
    """The samples, and each word's (start, end) in seconds."""
    time_s = np.arange(round(LETTER_S * rate)) / rate
    gap, parts, spans, now_s = np.zeros(round(GAP_S * rate / 2)), [], [], GAP_S / 2
    for word in text.split():
        tones = [0.2 * np.sin(2 * np.pi * PITCH_HZ[letter] * time_s) * np.hanning(len(time_s)) for letter in f"▁{word}"]
        parts += [gap, *tones, gap]
        spans.append((now_s + LETTER_S, now_s + LETTER_S * (1 + len(word))))
        now_s = spans[-1][1] + GAP_S
    samples = np.concatenate(parts)
    noise = 0.002 * (rate / 16000) ** 0.5 * np.random.default_rng(len(samples)).standard_normal(len(samples))
    return (samples + noise).astype(np.float32), spans


def padded(rows):
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True), torch.tensor([len(row) for row in rows])


def trained(name):
    model = AsrModel(TRAINED[name], replace(JOINT, ctc_loss_scale=1.0), TOKENIZER.vocab_size)
    model.load_state_dict(torch.load(TRAINED_DIR / f"{name}.pt"))
    return model


def train(config, steps=150):
    torch.manual_seed(0)
    model, generator = (
        AsrModel(config, replace(JOINT, ctc_loss_scale=1.0), TOKENIZER.vocab_size),
        np.random.default_rng(0),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02, betas=(0.9, 0.98), foreach=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, steps, pct_start=0.1, cycle_momentum=False)
    for step in range(steps):
        texts = [sentence(generator) for _ in range(8)]
        frames, lengths, _ = model.encoder(*encoder_inputs([speak(text)[0] for text in texts], CONFIG.input_spec))
        tokens = padded([TOKENIZER.encode(text) for text in texts])
        optimizer.zero_grad()
        model.losses(frames, lengths, *tokens, warmup=2 * step / steps, regularisation=None)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    # So brief a training can spread a token over frames that each prefer the blank, and greedy search then skips it.
    model.transducer.output.bias.data[0] -= 1.5
    return model


def untrained(heads=JOINT, seed=0, **encoder_changes):
    torch.manual_seed(seed)
    return AsrModel(replace(CONFIG, **encoder_changes), heads, TOKENIZER.vocab_size).eval()


def save(model, path, update=1, /, **changes):
    task = AsrRecord(model.heads, TOKENIZER, Normalisation(), typical_duration_s=3.5).to_dict()
    checkpoint = Checkpoint("finetune", model.state_dict(), config_to_dict(model.encoder.config), task, update)
    save_checkpoint(path, replace(checkpoint, **changes))
    return path


def write_cuts(path, clips):
    """`clips` maps an id to its samples and its transcript, or None."""
    with open(path, "w", encoding="utf-8") as file:
        for name, (samples, text) in clips.items():
            audio = path.with_name(f"{name}.wav")
            soundfile.write(audio, samples, 16000)
            span = {"id": name, "start": 0, "duration": len(samples) / 16000, "channel": 0}
            recording = {"id": name, "sources": [{"type": "file", "channels": [0], "source": str(audio)}]}
            recording |= {"sampling_rate": 16000, "num_samples": len(samples), "duration": span["duration"]}
            supervisions = [] if text is None else [{**span, "recording_id": name, "text": text}]
            print(
                json.dumps({**span, "type": "MonoCut", "recording": recording, "supervisions": supervisions}), file=file
            )
    return path


def write_manifests(folder, **splits):
    """Each split is a list of (what is said, its transcript or None)."""
    folder.mkdir(parents=True)
    for split, pairs in splits.items():
        clips = {f"{split}{index:02}": (speak(said)[0], text) for index, (said, text) in enumerate(pairs)}
        plain = write_cuts(folder / "plain.jsonl", clips)
        (folder / f"cuts_{split}.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
        plain.unlink()
    return folder


if __name__ == "__main__":
    for name, config in TRAINED.items():
        torch.save(train(config).state_dict(), TRAINED_DIR / f"{name}.pt")
