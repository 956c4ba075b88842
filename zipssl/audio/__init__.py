"""Decoding, resampling, the filterbank and pause detection."""
