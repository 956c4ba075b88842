"""The experiments behind docs/results.md, each run with the shipped commands."""

from pathlib import Path

TINY_50HZ = Path(__file__).with_name("tiny-50hz.toml")
