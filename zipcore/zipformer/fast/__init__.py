"""The paths that training takes. Each computes what a plain module does, with fewer passes over memory."""
