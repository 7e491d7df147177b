"""FP8 checkpoints, converted while loading."""
