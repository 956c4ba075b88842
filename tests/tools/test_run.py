"""`zipssl run` with held-out sets. Its stages run in this process, which is far quicker."""

import json

import numpy as np
import pytest
import soundfile

from tests.support import succeeding
from tests.train.kit import QUIET, SIZES
from zipssl.cli import find_command
from zipssl.tools import run, stages


@pytest.fixture(autouse=True)
def stages_in_this_process(monkeypatch):
    monkeypatch.setattr(
        stages, "run_stage", lambda name, words: succeeding(find_command(name).main, *words, "--json").result
    )


def test_every_dev_source_is_kept_and_every_test_set_is_scored_in_its_language(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    for folder, count in {"speech": 4, "a": 1, "b,c": 1, "street": 2, "x=y": 1}.items():
        (tmp_path / folder).mkdir()
        for number in range(count):
            soundfile.write(f"{folder}/{folder[0]}{number}.wav", generator.normal(0, 0.1, 40_000), 16000)
            (tmp_path / f"{folder}/{folder[0]}{number}.txt").write_text("KIR")
    training = f"{QUIET} --num-updates 1"
    words = ["speech", "--out", "out", "--dev", "a", "--dev", "b,c", "--test", "noisy=street", "--test", "x=y"]
    words += ["--language", "tr", "--kmeans-flags", "--num-clusters 4"]
    words += ["--pretrain-flags", f"{SIZES} {training}", "--finetune-flags", training]
    result = succeeding(run.COMMAND.main, *words, "--json").result
    scores = {name: json.loads((tmp_path / f"out/finetune/decode-{name}.json").read_text()) for name in result["sets"]}
    assert {name: each["utterances"] for name, each in scores.items()} == {"dev": 2, "test": 1, "test_noisy": 2}
    assert scores["test"]["worst"][0]["reference"] == "kır"
    last_line = f"test_noisy: CER {scores['test_noisy']['cer']:.1f}%, WER {scores['test_noisy']['wer']:.1f}%"
    assert run.COMMAND.describe(result).splitlines()[-1] == last_line
