"""Refusing Gemma 4's vision tower where every image would fail in it."""

from typing import Any

import torch
import vllm
from torch import nn

from vllm_cairn import StartupError
from vllm_cairn.loading import ModelEdit


class RequireMemoryInfo(ModelEdit):
    """vLLM 0.35's class sizes the tower's batches by an accelerator's free memory."""

    def __init__(self, media: Any) -> None:
        self._sees = any(map(media.get_limit_per_prompt, ("image", "video")))

    def built(self, model: nn.Module) -> None:
        # Other classes, such as EmbeddingGemma 2's, borrow this method.
        encode = getattr(model, "_process_image_input", None)
        is_gemma_4 = getattr(encode, "__module__", "") == "vllm.model_executor.models.gemma4_mm"
        if not (self._sees and is_gemma_4 and vllm.__version__ < "0.36"):
            return
        try:
            torch.accelerator.get_memory_info()
        except (AssertionError, RuntimeError):  # Which one depends on torch's build.
            raise StartupError(
                f"In vLLM {vllm.__version__}, Gemma 4's vision tower needs an accelerator.",
                "Upgrade to vLLM 0.36, or start with --language-model-only.",
            ) from None
