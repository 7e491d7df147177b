"""Parts of vLLM that plugins need, and that lie among its workers or differ between versions."""

from vllm_cairn._adapter.differences import CacheHolder, guards_fp16
from vllm_cairn._adapter.speculation import method_config

__all__ = ["CacheHolder", "guards_fp16", "method_config"]
