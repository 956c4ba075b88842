"""Limits that one stage applies, and an earlier one warns of."""

LONGEST_TRANSCRIBED_S = 120.0  # attention's memory grows with the square
MAX_UNUSABLE_SHARE = 0.25  # of the cuts; more means a lost disk, and not a few bad files
