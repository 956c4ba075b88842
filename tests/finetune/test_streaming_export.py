"""Streaming exports, in the real sherpa-onnx."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import soundfile

import zipssl
from finetune.export import COMMAND
from tests.finetune import icefall, test_export, tones
from tests.finetune.test_export import no_trace_log  # noqa: F401
from zipssl.asr.onnx import graphs
from zipssl.asr.onnx.plan import CTC, STREAMING_CTC, TRANSDUCER
from zipssl.asr.onnx.vocab import vocab_table
from zipssl.asr.tokens import Tokenizer, build_tokenizer

# As a server would: streams that start at different times share each batch.
USER_PROGRAM = """
import json, sys, sherpa_onnx, soundfile
recognizer = getattr(sherpa_onnx.OnlineRecognizer, sys.argv[1])(tokens="tokens.txt", **json.loads(sys.argv[2]))
clips = [soundfile.read(path, dtype="float32")[0] for path in sys.argv[3:]]
streams = [recognizer.create_stream() for _ in clips]
for turn in range(100):
    for late, (stream, clip) in enumerate(zip(streams, clips)):
        if turn >= late and len(piece := clip[3000 * (turn - late) :][:3000]):
            stream.accept_waveform(16000, piece)
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
print(json.dumps([[recognizer.get_result(stream), recognizer.timestamps(stream)] for stream in streams]))
"""


def in_sherpa(folder, bundle, files, **options):
    keywords = json.dumps(bundle.files("fp32") | options)
    command = [sys.executable, "-c", USER_PROGRAM, bundle.loader, keywords, *map(str, files)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_both_heads_stream_in_sherpa(causal_checkpoint, cuts, texts, tmp_path, result_of, refusal_of, monkeypatch):
    out, flags = tmp_path / "out", ["--left-context-frames", 20]
    result = result_of(COMMAND, "--checkpoint", causal_checkpoint, "--out", out, "--cuts", cuts, *flags)
    streaming = result["streaming"]
    assert (streaming["chunk_size"], streaming["left_context_frames"]) == (8, 16)
    files = [tmp_path / f"{index}.wav" for index in range(4)]
    for file, text in zip(files, [*texts[:3], "cab ba " * 4], strict=True):
        tail = round(16000 * streaming["tail_padding_seconds"])
        quiet = 0.002 * np.random.default_rng(0).standard_normal(tail)
        soundfile.write(file, np.concatenate([tones.speak(text)[0], quiet]), 16000)
    for bundle in (STREAMING_CTC, TRANSDUCER):
        trials = result["sherpa_onnx"][bundle.head]
        assert trials["fp32"]["same_text"] == 20 and trials["int8"]["same_text"] >= 15
        recognizer = zipssl.load_recognizer(causal_checkpoint, head=bundle.head, chunk_size=8)
        ours, theirs = [recognizer.recognize(file) for file in files], in_sherpa(out, bundle, files)
        assert [text for text, _ in theirs] == [each.text for each in ours]
        assert theirs[-1][1][-1] == pytest.approx(ours[-1].words[-1].end - 0.04, abs=1e-3)

    (out / "hot.txt").write_text("cabƒ\n", encoding="utf-8")
    hot = {"hotwords_file": "hot.txt", "hotwords_score": 9.0, "modeling_unit": "bpe", "bpe_vocab": "bpe.vocab"}
    beam = {"decoding_method": "modified_beam_search", "max_active_paths": 16}
    usual, favoured = (in_sherpa(out, TRANSDUCER, files[-1:], **beam | more)[0][0] for more in ({}, hot))
    assert "cabƒ" in favoured and "cabƒ" not in usual

    def write_the_first_models(model, bundles, folder):
        for file in out.glob("*.onnx"):
            shutil.copy(file, folder)

    monkeypatch.setattr(graphs, "write_graphs", write_the_first_models)
    other = tones.save(tones.untrained(causal=True, chunk_size=(8,), left_context_frames=(16,)), tmp_path / "other.pt")
    assert "differs from the model" in refusal_of(COMMAND, "--checkpoint", other, "--out", out)


def test_icefalls_causal_model_streams_in_sherpa(vectors, tmp_path, result_of):
    path = icefall.write_repo(tmp_path / "repo", icefall.first_stack(arrays := vectors("icefall_streaming")))
    result = result_of(COMMAND, "--checkpoint", path, "--out", tmp_path, "--chunk-size", 16)
    assert [trials["fp32"]["same_text"] for trials in result["sherpa_onnx"].values()] == [6, 6]
    soundfile.write(audio := tmp_path / "a.wav", np.pad(arrays["wav"].numpy(), (0, 400)), 16000)  # five whole steps
    for bundle in (STREAMING_CTC, TRANSDUCER):
        ours = zipssl.load_recognizer(path, head=bundle.head).stream().accept(soundfile.read(audio)[0])[-1].text
        assert ours and " ".join(in_sherpa(tmp_path, bundle, [audio])[0][0].split()) == ours


@pytest.mark.parametrize(("name", "flags"), [("icefall_asr", []), ("icefall_streaming", ["--chunk-size", -1])])
def test_icefalls_models_are_exported_for_whole_utterances(vectors, tmp_path, result_of, name, flags):
    path = icefall.write_repo(tmp_path / "repo", icefall.first_stack(vectors(name)), attention_decoder_num_heads=2)
    assert result_of(COMMAND, "--checkpoint", path, "--out", tmp_path, *flags)["streaming"] is None
    for bundle in (CTC, TRANSDUCER):
        ours = zipssl.load_recognizer(path, head=bundle.head).transcribe(audio := tmp_path / "repo/test.wav")
        assert ours and " ".join(test_export.in_sherpa(tmp_path, bundle, [audio])[0][0].split()) == ours


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({}, ["--chunk-size", 16], "not causal"),
        ({"causal": True}, ["--left-context-frames", -1], "would grow"),
        ({"causal": True, "frontend": "waveform", "extractor_mode": "layer_norm"}, [], "a streaming model filterbanks"),
    ],
)
def test_a_model_that_cannot_stream_in_sherpa_is_told_why(tmp_path, refusal_of, changes, flags, reason):
    path = tones.save(tones.untrained(**changes), tmp_path / "m.pt")
    assert reason in refusal_of(COMMAND, "--checkpoint", path, "--out", tmp_path / "out", *flags)


def test_the_vocabulary_for_hot_words_has_sentencepieces_scores():
    generator = np.random.default_rng(0)
    tokenizer = build_tokenizer([tones.sentence(generator) for _ in range(200)], "bpe", 12)
    processor: sentencepiece.SentencePieceProcessor = tokenizer._processor
    rows = [line.split("\t") for line in vocab_table(tokenizer).splitlines()]
    assert [piece for piece, _ in rows] == list(tokenizer.symbols) and min(float(score) for _, score in rows) < -1
    assert all(float(score) == pytest.approx(processor.get_score(processor[piece]), 1e-5) for piece, score in rows)
    assert vocab_table(Tokenizer(["<blk>", "一", "二"])) is None
