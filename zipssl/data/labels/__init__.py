"""The frame labels on disk."""
