"""The GPU's fast path: the plain modules under `torch.compile`, with every draw and schedule passed as data."""
