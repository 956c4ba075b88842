"""`zipssl diagnose`: what is wrong with a checkpoint, or what changed between two."""
