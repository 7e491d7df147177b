"""What core provides by default: layers, the sampler and its filters."""
