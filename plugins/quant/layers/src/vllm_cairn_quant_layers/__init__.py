"""Linear layers and experts for any quantized format of matrices."""
