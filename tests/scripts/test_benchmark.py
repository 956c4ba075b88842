"""The benchmark's machinery. Its figures are not tested."""

from functools import partial

import pytest

from scripts.benchmarks import workloads
from scripts.benchmarks.__main__ import COMMAND, choose_rows, describe, summarise
from scripts.benchmarks.turns import take_turns


def test_sides_take_turns_and_count_what_they_save():
    case = workloads.Case("cpu", "fp32", threads=1, clock=0, batch_size=2, seconds=1, model="tiny")
    sides = {"kept": (workloads.our_step, case), "redone": (partial(workloads.our_step, checkpointing=True), case)}
    kept, redone = take_turns(sides, turns=2).values()
    assert len(kept.seconds) == len(redone.seconds) == 2
    assert 0 < redone.saved_mb < kept.saved_mb / 4


def test_medians_are_plain_numbers_beside_their_spreads():
    result = summarise({"step": [7.0, 5.0, 5.2], "tiny": [2.0]})
    assert result == {"step": 5.2, "tiny": 2.0, "spread": {"step": [5.0, 7.0], "tiny": [2.0, 2.0]}}
    _, step, tiny, *_ = describe(result | {"setup": {}}).splitlines()
    assert step.endswith("5.5: missed")
    assert tiny.endswith("1.5: met")


def test_counts_are_judged_as_limits_and_targets_follow_the_setup():
    result = summarise({"device_gb": [56.0], "device_syncs": [1], "step_waveform": [1.3]})
    _, traffic, syncs, waveform, *_ = describe(result | {"setup": {"precision": "fp32"}}).splitlines()
    assert traffic.endswith("at most 55: missed") and syncs.endswith("at most 1: met") and waveform.endswith("1.2: met")


def test_rows_are_chosen_by_any_of_their_keys(capsys):
    assert choose_rows("memory, step_waveform,tiny") == ["step", "tiny"]
    with pytest.raises(SystemExit, match="2"):
        COMMAND.main(["--rows", "encodr"])
    assert "no row 'encodr'" in capsys.readouterr().err
