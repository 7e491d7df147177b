"""This plugin's attention, for another that takes a variant of it."""

from vllm_cairn_paged._layer import PagedAttention, attend_cached

__all__ = ["PagedAttention", "attend_cached"]
