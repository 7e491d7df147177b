"""Everything that faces vLLM's engine, and every difference between vLLM versions."""
