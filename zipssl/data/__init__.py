"""From cuts on disk to batches: the index, labels, sampler, micro-batches, loader and augmentation."""
