"""Counting the work of the CUDA path without a GPU: the real update runs on the meta device, which holds no values."""
