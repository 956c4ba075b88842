"""Tokens, heads, losses, decoding and export."""
