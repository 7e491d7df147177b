"""K3 as published: the language model, with its tower."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.models.kimi_k3.common import mm_preprocess
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_cairn_kimi_k3._model import KimiForCausalLM
from vllm_cairn_kimi_k3._tower import Projector, Tower


@MULTIMODAL_REGISTRY.register_processor(
    mm_preprocess.KimiK3MultiModalProcessor,
    info=mm_preprocess.KimiK3ProcessingInfo,
    dummy_inputs=mm_preprocess.KimiK3DummyInputsBuilder,
)
class KimiWithImages(KimiForCausalLM, SupportsMultiModal):
    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        return "<|kimi_image_placeholder|>"

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        config: Any = vllm_config.model_config.hf_config
        with self._mark_tower_model(vllm_config, "image"):
            self.vision_tower = Tower(config.vision_config)
            self.mm_projector = Projector(config.vision_config, config.text_config.hidden_size)

    def get_language_model(self) -> Any:
        return self

    def embed_multimodal(self, **inputs: Any) -> Any:
        if (given := inputs.get("image_embeds")) is not None:
            return given.split(inputs["image_num_tokens"].flatten().tolist())
        grids = [(rows, columns) for _, rows, columns in inputs["grid_thws"].tolist()]
        images = inputs["pixel_values"].split([rows * columns for rows, columns in grids])
        return [
            self.mm_projector(self.vision_tower(*each)) for each in zip(images, grids, strict=True)
        ]

    def embed_input_ids(
        self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
    ) -> Any:
        embedded = super().embed_input_ids(input_ids)
        if multimodal_embeddings:
            embedded[is_multimodal] = torch.cat(multimodal_embeddings).to(embedded.dtype)
        return embedded
