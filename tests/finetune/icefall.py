"""Checkpoints in icefall's layout, from its reference vectors."""

import io
import re

import sentencepiece
import soundfile
import torch

SYMBOLS = ["<blk>", "<sos/eos>", "<unk>", "▁", "▁DO", *"AEDFIMOR"]  # these spell the tunes
TABLE = "".join(f"{symbol} {index}\n" for index, symbol in enumerate([*SYMBOLS, "#0", "#1"]))


def weights_of(arrays):
    return {key.removeprefix("sd/"): tensor for key, tensor in arrays.items() if key.startswith("sd/")}


def first_stack(arrays):
    """The same model with only its first stack, which is far quicker to train and to trace."""
    kept = {key: array for key, array in arrays.items() if not re.match(r"sd/encoder\.encoders\.[1-9]", key)}
    reads_encoder = re.compile(r"(encoder_proj|am_proj|ctc_output\.1|src_attn\.linear_[kv])\.weight")
    return {key: array[:, :16].clone() if reads_encoder.search(key) else array for key, array in kept.items()}


def write_repo(folder, arrays, **flags):
    """As icefall's models are published. Returns the checkpoint."""
    (folder / "exp").mkdir(parents=True)
    (folder / "data/lang_bpe_13").mkdir(parents=True)
    (folder / "data/lang_bpe_13/tokens.txt").write_text(TABLE, encoding="utf-8")
    soundfile.write(folder / "test.wav", arrays["wav"].numpy(), 16000)
    torch.save({"model": weights_of(arrays), **flags}, folder / "exp/pretrained.pt")
    return folder / "exp/pretrained.pt"


def text_of(tokens):
    return " ".join("".join(SYMBOLS[token] for token in tokens.tolist()).replace("▁", " ").split())


def subword_model(texts):
    """Trained as icefall trains its own."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        vocab_size=len(SYMBOLS),
        character_coverage=1.0,
        user_defined_symbols=SYMBOLS[:2],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()
