"""M3 as published: the language model, with its tower."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.models.minimax_m3.common import mm_preprocess
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_cairn.parts import Linears
from vllm_cairn_minimax_m3._model import MiniMaxForCausalLM
from vllm_cairn_minimax_m3._tower import Mlp, Tower


@MULTIMODAL_REGISTRY.register_processor(
    mm_preprocess.MiniMaxM3VLMultiModalProcessor,
    info=mm_preprocess.MiniMaxM3VLProcessingInfo,
    dummy_inputs=mm_preprocess.MiniMaxM3VLDummyInputsBuilder,
)
class MiniMaxWithMedia(MiniMaxForCausalLM, SupportsMultiModal):
    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> Any:
        return getattr(mm_preprocess.MiniMaxM3VLProcessingInfo, f"{modality.upper()}_TOKEN")

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        config: Any = vllm_config.model_config.hf_config
        vision, width = config.vision_config, config.text_config.hidden_size
        self._merged: int = width * vision.spatial_merge_size**2

        def projector(name: str, inputs: int) -> Mlp:
            widths = inputs, config.projector_hidden_size, width
            return Mlp(Linears(vllm_config, name, True), "linear_", widths)

        with self._mark_tower_model(vllm_config, {"image", "video"}):
            tower = "vision_tower.vision_model"
            self.vision_tower: Any = nn.ModuleDict(
                {"vision_model": Tower(vision, vllm_config, tower)}
            )
            self.multi_modal_projector = projector("multi_modal_projector", vision.hidden_size)
            self.patch_merge_mlp = projector("patch_merge_mlp", self._merged)

    def get_language_model(self) -> Any:
        return self

    def embed_multimodal(self, **inputs: Any) -> Any:
        is_video = "video_grid_thw" in inputs
        grids = inputs["video_grid_thw" if is_video else "image_grid_thw"]
        items = inputs["pixel_values_videos" if is_video else "pixel_values"]
        encoded = (
            self.multi_modal_projector(self.vision_tower.vision_model(patches, *grid))
            for patches, grid in zip(
                items.split(grids.prod(1).tolist()), grids.tolist(), strict=True
            )
        )
        return [self.patch_merge_mlp(each.reshape(-1, self._merged)) for each in encoded]

    def embed_input_ids(
        self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
    ) -> Any:
        embedded = super().embed_input_ids(input_ids)
        if multimodal_embeddings:
            embedded[is_multimodal] = torch.cat(multimodal_embeddings).to(embedded.dtype)
        return embedded
