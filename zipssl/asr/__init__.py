"""Speech recognition on an encoder: text, tokens, heads, search and ONNX export."""
