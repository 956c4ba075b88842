"""Eden, the Zipformer's learning-rate schedule."""


def eden_factor(batch_ratio: float, epoch_ratio: float, warmup_ratio: float, warmup_start: float) -> float:
    """The share of the base rate. Each ratio is the progress so far over that term's length, in any one unit."""
    decay = ((1 + batch_ratio**2) * (1 + epoch_ratio**2)) ** -0.25
    return decay * min(1.0, warmup_start + (1 - warmup_start) * warmup_ratio)
