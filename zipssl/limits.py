"""Limits that training applies, and that `prepare` and `check` warn about."""

LONGEST_TRANSCRIBED_S = 120.0  # attention's memory grows with the square of the length
MAX_UNUSABLE_SHARE = 0.25  # of the cuts; more suggests a lost disk, so the job stops
