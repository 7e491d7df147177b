"""Finding plugins and combining their answers. Nothing here imports torch or vLLM."""
