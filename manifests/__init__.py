"""Corpora in, checked cuts out; the indexed corpus and the label store that the stages read."""
