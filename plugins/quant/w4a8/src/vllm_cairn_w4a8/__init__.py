"""4-bit weights with int8 activations."""
