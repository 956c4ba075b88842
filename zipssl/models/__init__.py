"""The encoder and front-end interfaces, and their implementations."""
