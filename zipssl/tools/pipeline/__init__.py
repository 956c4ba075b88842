"""The parts of `zipssl run`."""
