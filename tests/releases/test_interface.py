"""A program written against any release keeps working: its commands, flags, `--json` keys and Python calls."""

import json
import shlex

import pytest

from tests.releases import program
from tests.releases.interface import flags_in, keys_in, missing_flags, missing_keys
from tests.support import run_module, succeeding
from zipssl.cli import main

TWINS = {
    "prepare": "manifests.prepare",
    "check": "manifests.check",
    "kmeans": "ssl.kmeans",
    "pretrain": "ssl.pretrain",
    "finetune": "finetune.train",
    "decode": "finetune.decode",
    "transcribe": "finetune.transcribe",
    "export": "finetune.export",
}


def result_of(*words):
    return succeeding(main, *words, "--json").result


def test_every_command_offers_its_flags_and_choices(release):
    for command, stored in release.flags.items():
        offered = flags_in(succeeding(main, *command.split(), "--help").output)
        assert not missing_flags(stored, offered), command


def test_so_do_their_twins(release):
    for command, module in TWINS.items():
        assert not missing_flags(release.flags[command], flags_in(run_module(module, "--help").stdout)), module


# The keys of the two training commands are checked when the stored runs are resumed.
@pytest.mark.parametrize(
    "command", ["prepare", "check", "kmeans", "plan", "decode", "transcribe", "export", "diagnose", "report", "run"]
)
def test_json_keeps_its_keys_and_their_types(release, command, monkeypatch):
    # `run` would start a process for each stage, which takes far longer than the stages do.
    monkeypatch.setattr("zipssl.tools.stages.run_stage", lambda name, words: result_of(name, *words))
    cases = [case for case in release.commands.values() if case["command"].split()[0] == command]
    assert cases
    for case in cases:
        result = result_of(*shlex.split(case["command"]))
        assert not missing_keys(case["keys"], keys_in(result)), case["command"]


def test_a_lost_flag_choice_or_key_would_be_noticed():
    stored = flags_in("  --size N, --n N  help\n  --on [0|1]\n  --device auto|cpu\n                 see --other\n")
    assert stored == {"--size": "N", "--n": "N", "--on": "0|1", "--device": "auto|cpu"}
    assert missing_flags(stored, {"--size": "X", "--on": "0|1", "--device": "auto|mps"}) == ["--device cpu", "--n"]
    keys = keys_in({"wer": 1, "files": [{"text": "", "end": 0.5}], "skipped": [{"why": ""}], "labels": None})
    offered = keys_in({"wer": "1", "files": [{"text": ""}], "skipped": [], "labels": {}, "new": 0})
    assert missing_keys(keys, offered) == [".wer", ".files[].end"]


def test_the_python_recogniser_gives_the_same_text_and_times(release):
    found, expected = program.transcripts(), release.results["transcripts"]
    assert json.loads(json.dumps(found[: len(expected)])) == expected
    assert found[0]["file"] == (release.folder / program.CLIP).with_suffix(".txt").read_text()


def test_the_python_encoder_gives_the_same_features(release):
    found = program.features()
    for name, expected in release.results["features"].items():
        assert found[name]["lengths"] == expected["lengths"], name
        assert found[name]["frames"] == pytest.approx(expected["frames"], abs=2e-4), name


def test_mistakes_raise_the_same_error(release):
    assert set(program.refusals()) >= set(release.results["refusals"]) > set()
