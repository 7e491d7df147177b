"""Linear layers and experts for any quantized format of matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import hookimpl

if TYPE_CHECKING:
    from vllm_cairn.loading import WeightTransform
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_weight_transforms(settings: Settings) -> list[WeightTransform]:
    if not settings.vllm_config.model_config.quantization:
        return []
    from vllm_cairn_quant_layers._transform import ReceiveMatrices

    return [ReceiveMatrices(settings)]
