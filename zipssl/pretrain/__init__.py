"""Masked prediction of k-means labels."""
