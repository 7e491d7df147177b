"""The attention of vLLM's vision towers."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.model_loader import get_model_cls

from vllm_cairn_paged.ops import attention_with_lse


class TowerAttention(MMEncoderAttention):
    @classmethod
    def maybe_recompute_cu_seqlens(
        cls, attn_backend: Any, cu_seqlens: np.ndarray, *_: Any, **__: Any
    ) -> Tensor:
        return torch.from_numpy(cu_seqlens)  # On the device, each layer would wait for them.

    def forward_oot(
        self, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Any = None, *_: Any, **__: Any
    ) -> Tensor:
        """Each of a batch is one image, or else several that start at `cu_seqlens`."""
        spans = [slice(None)]
        if cu_seqlens is not None:
            spans = [slice(*ends) for ends in pairwise(cu_seqlens.tolist()) if ends[0] < ends[1]]
        heads = (x.reshape(*x.shape[:2], -1, self.head_size) for x in (query, key, value))
        results = [
            attention_with_lse(queries[span], keys[span], values[span], self.scale, False)[0]
            for queries, keys, values in zip(*heads, strict=True)
            for span in spans
        ]
        return torch.cat(results).view(query.shape)


def replacements(model_config: Any) -> dict[str, type]:
    """vLLM replaces a layer by its own class's name, and Whisper's encoder has a subclass."""
    get_model_cls(model_config)  # It imports them.
    return {"MMEncoderAttention": TowerAttention} | {
        layer.__name__: type(layer.__name__, (layer, TowerAttention), {})
        for layer in MMEncoderAttention.__subclasses__()
        if layer is not TowerAttention and layer.forward_native is TowerAttention.forward_native
    }
