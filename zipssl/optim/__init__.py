"""Optimisers over flat parameter buffers, and their schedules."""
