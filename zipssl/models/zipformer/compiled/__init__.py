"""The tuned path of a GPU: the plain modules under `torch.compile`, with every draw and schedule passed as data."""
