"""Speech recognition as a task for the training loop: its defaults, tokens and examples."""
