"""A user's own head and loss, trained by the loop that pretraining uses."""
