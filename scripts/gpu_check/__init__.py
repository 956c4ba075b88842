"""scripts/gpu-check: everything that only a GPU can show, in parts that each have a time limit."""
