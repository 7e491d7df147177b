"""An int8 KV cache."""
