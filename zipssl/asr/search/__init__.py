"""Searches that turn the heads' scores into token sequences."""
