"""Every architecture that both vLLM and transformers have, made tiny and compared."""
