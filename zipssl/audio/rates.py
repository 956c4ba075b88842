"""The rates that every stage agrees on."""

SAMPLE_RATE = 16_000
FBANK_HOP_SAMPLES = 160
FBANK_WINDOW_SAMPLES = 400
NUM_MEL_BINS = 80
FRAME_RATE_HZ = 50  # of labels and pause detection; a front end states its own in its InputSpec
FRAME_HOP_SAMPLES = SAMPLE_RATE // FRAME_RATE_HZ
