"""Core's own runner, sampler and layers."""
