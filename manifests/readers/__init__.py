"""One reader for each corpus format, and the rules that tell the formats apart."""
