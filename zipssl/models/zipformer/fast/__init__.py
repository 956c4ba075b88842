"""The CPU's fast path: a hand-written backward pass that gives the plain results in fewer passes over memory."""
