"""The commands that are not a stage: run, demo, plan, diagnose, report and selftest."""
