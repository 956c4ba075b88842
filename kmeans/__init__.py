"""Features, the codebook, labels and their quality."""
