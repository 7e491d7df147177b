"""What the class of a draft model must tell vLLM."""

from vllm_cairn._adapter.speculation import method_config

__all__ = ["method_config"]
