"""The first stage: corpora in, checked lhotse cuts out."""
