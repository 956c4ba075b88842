"""The one training loop, which pretraining and fine-tuning plug into."""
