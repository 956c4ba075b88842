"""Exports are judged by the real sherpa-onnx. Tracing takes many seconds, so the tests of one export share it."""

import json
import logging
import shutil
import subprocess
import sys

import onnx
import pytest

from finetune.export import COMMAND
from tests.finetune import tones
from zipssl.asr.config import HeadSettings
from zipssl.asr.loading import load_model
from zipssl.asr.onnx import graphs
from zipssl.asr.onnx.plan import CTC, TRANSDUCER, WAVEFORM_CTC, plan_export
from zipssl.asr.recognizer import Recognizer
from zipssl.asr.search.settings import SearchSettings

# As a user would write it: all files in one unequal batch.
USER_PROGRAM = """
import json, sys, sherpa_onnx, soundfile
recognizer = getattr(sherpa_onnx.OfflineRecognizer, sys.argv[1])(tokens="tokens.txt", **json.loads(sys.argv[2]))
streams = [recognizer.create_stream() for _ in sys.argv[3:]]
for stream, path in zip(streams, sys.argv[3:]):
    stream.accept_waveform(16000, soundfile.read(path, dtype="float32")[0])
recognizer.decode_streams(streams)
print(json.dumps([[stream.result.text, stream.result.timestamps] for stream in streams]))
"""


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """pytest's log capture would make torch write out every graph that it builds."""
    monkeypatch.setattr(logger := logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(logger, "addHandler", lambda _: None)  # pytest adds its own again before the test's body


def in_sherpa(folder, bundle, files):
    command = [sys.executable, "-c", USER_PROGRAM, bundle.loader, json.dumps(bundle.files("fp32")), *map(str, files)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_joint_model_runs_in_sherpa_and_a_faulty_export_replaces_nothing(
    checkpoint, cuts, tmp_path, result_of, refusal_of, monkeypatch
):
    out = tmp_path / "out"
    result = result_of(COMMAND, "--checkpoint", checkpoint, "--out", out, "--cuts", cuts)
    names = [f"{graph}{kind}.onnx" for graph in ("decoder", "encoder", "joiner", "model") for kind in (".int8", "")]
    assert sorted(file.name for file in out.iterdir()) == ["bpe.vocab", *names, "tokens.txt"]
    assert len(result["warnings"]) == 1 and "attention head is left out" in result["warnings"][0]
    for name in ("encoder.int8.onnx", "joiner.int8.onnx", "model.int8.onnx"):
        assert "MatMulInteger" in {node.op_type for node in onnx.load(out / name).graph.node}
    assert b"zipssl/asr" not in (out / "model.onnx").read_bytes()

    clips = {"blip": (tones.speak("c")[0][2400:2880], "c"), "long": (tones.speak("cab ƒa bcƒ " * 9)[0], "")}
    tones.write_cuts(tmp_path / "more.jsonl", clips)
    files = [*sorted(cuts.parent.glob("*.wav"))[:8], tmp_path / "blip.wav", tmp_path / "long.wav"]
    for bundle in (CTC, TRANSDUCER):
        trials = result["sherpa_onnx"][bundle.head]
        assert trials["fp32"]["same_text"] == 20 and trials["int8"]["wer"] <= trials["fp32"]["wer"] + 5 <= 15
        recognizer = Recognizer(load_model(checkpoint), SearchSettings(head=bundle.head))
        ours, theirs = [recognizer.recognize(file) for file in files], in_sherpa(out, bundle, files)
        assert [" ".join(text.split()) for text, _ in theirs] == [each.text for each in ours]
        assert theirs[-1][1][-1] == pytest.approx(ours[-1].words[-1].end - 0.04, abs=1e-3)
        assert in_sherpa(out, bundle, [tmp_path / "blip.wav"]) == [["", []]]

    def write_the_first_models(model, bundles, folder):
        for name in names:
            shutil.copy(out / name, folder)

    before = {file.name: file.read_bytes() for file in out.iterdir()}
    monkeypatch.setattr(graphs, "write_graphs", write_the_first_models)
    other = tones.save(tones.untrained(), tmp_path / "other.pt")
    assert "differs from the model" in refusal_of(COMMAND, "--checkpoint", other, "--out", out)
    monkeypatch.setattr("finetune.export.token_table", lambda symbols: "<blk> 0 0\n")
    assert "sherpa-onnx fails" in refusal_of(COMMAND, "--checkpoint", checkpoint, "--out", out)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before


def test_a_normalising_waveform_model_runs_in_sherpa(cuts, tmp_path, result_of):
    model = tones.untrained(frontend="waveform", do_normalize=True, output_downsampling_factor=1)
    (tmp_path / "encoder.onnx").touch()
    result = result_of(COMMAND, "--checkpoint", tones.save(model, tmp_path / "m.pt"), "--out", tmp_path, "--cuts", cuts)
    assert result["loaders"] == {"ctc": WAVEFORM_CTC.loader} and result["sherpa_onnx"]["ctc"]["fp32"]["same_text"] == 20
    assert "transducer head is left out" in result["warnings"][0] and "encoder.onnx in" in result["warnings"][-1]


def test_equal_text_is_doubted_when_there_is_none(cuts, tmp_path, result_of, capsys):
    model = tones.untrained(HeadSettings())
    model.ctc.output.bias.data[0] = 20
    result_of(COMMAND, "--checkpoint", tones.save(model, tmp_path / "m.pt"), "--out", tmp_path, "--cuts", cuts)
    assert "gives no text on any of these cuts" in capsys.readouterr().err


def test_a_50_hz_transducer_is_exported_with_a_warning_about_its_times():
    bundles, notes = plan_export(tones.untrained(output_downsampling_factor=1).encoder.config, ("transducer", "ctc"))
    assert bundles == [TRANSDUCER, CTC] and len(notes) == 1 and "multiply its timestamps by 0.5" in notes[0]


@pytest.mark.parametrize(
    ("heads", "frontend", "reason"),
    [
        (HeadSettings(), "waveform", "standardises every waveform"),
        (HeadSettings(use_transducer=True), "waveform", "takes waveforms"),
        (HeadSettings(use_ctc=False, use_attention_decoder=True), "fbank", "attention decoder"),
    ],
)
def test_a_model_that_sherpa_cannot_run_is_told_why(tmp_path, refusal_of, heads, frontend, reason):
    path = tones.save(tones.untrained(heads, frontend=frontend), tmp_path / "m.pt")
    assert reason in refusal_of(COMMAND, "--checkpoint", path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
