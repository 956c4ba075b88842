"""zipssl: self-supervised speech, from audio to a deployed model."""
