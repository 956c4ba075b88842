"""The Zipformer2 encoder. Start at model.py and layer.py; fast/ and compiled/ are the CPU's and GPU's fast paths."""
