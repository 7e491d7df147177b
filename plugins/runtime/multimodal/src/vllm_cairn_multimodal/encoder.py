"""The service that runs the towers, for a plugin that feeds their outputs in another way."""

from vllm_cairn_multimodal._encoder import Encoder

__all__ = ["Encoder"]
