"""The experiments behind docs/results.md, each run with the shipped commands."""
