"""The one training loop. `zipssl.train(...)` calls it with a user's task; see `zipssl.custom`."""
