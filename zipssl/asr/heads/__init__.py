"""The networks on top of the encoder, and their losses."""
