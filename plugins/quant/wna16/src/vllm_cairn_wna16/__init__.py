"""4-bit and 8-bit weights from AWQ, GPTQ and compressed-tensors."""
