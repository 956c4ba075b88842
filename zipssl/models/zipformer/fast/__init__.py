"""The tuned path of a CPU. It computes what a plain module does, with fewer passes over memory."""
