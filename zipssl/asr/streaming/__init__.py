"""Recognition of audio as it arrives, with a causal encoder."""
