"""The verdicts of scripts/compare-commits. A whole comparison takes minutes, so it is run by hand."""

import numpy as np
import pytest

from scripts import compare_commits
from tests.support import refusal

ONE = np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ({"x": ONE * np.nan}, {"x": ONE * np.nan}, None),
        (
            {"x": ONE, "y": ONE, "z": ONE},
            {"x": ONE, "y": np.nextafter(ONE, 2), "z": -ONE},
            "y differs by up to 1.19e-07",
        ),
        ({"x": 0 * ONE}, {"x": 0 * -ONE}, "x differs by up to 0"),
        ({"x": ONE}, {"x": ONE[None]}, "x is float32 (2,) in A, and float32 (1, 2) in B"),
        ({}, {"x": ONE}, "x is only in B"),
    ],
)
def test_the_first_tensor_with_other_bits_is_named(a, b, verdict):
    assert compare_commits.first_difference(a, b) == verdict


def test_an_unknown_commit_is_refused():
    assert "cannot check out 'no-such-commit'" in refusal(compare_commits.COMMAND.main, "no-such-commit")
