"""The foundation: audio, features, the Zipformer, optimisers, the training loop and checkpoints."""
