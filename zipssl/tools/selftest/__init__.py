"""`zipssl selftest`: whether this machine or cluster trains rightly, and how fast."""
