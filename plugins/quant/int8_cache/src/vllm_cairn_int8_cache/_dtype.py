"""Adds `int8` to vLLM's values of `--kv-cache-dtype`. vLLM calls this before it reads the flag."""

from typing import Any


def register() -> None:
    import torch
    from vllm.platforms import current_platform

    if not type(current_platform).__module__.startswith("vllm_cairn."):
        return  # vLLM's own devices have no such cache.

    from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    class Int8:
        name = "int8"

        def torch_dtype(self) -> torch.dtype:
            return torch.int8

        def quant_mode(self) -> Any:
            return KVQuantMode.CUSTOM

    if not is_known_kv_cache_dtype(Int8.name):
        register_kv_cache_dtype(Int8.name)(Int8)
