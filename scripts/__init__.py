"""Tools for working on zipssl; not installed."""
