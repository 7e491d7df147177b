"""The vision tower, of which every rank has all. `config` is transformers' vision configuration."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.vision_utils import get_vision_position_ids
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import QKVParallelLinear

from vllm_cairn.ops import rope
from vllm_cairn.parts import Linears
from vllm_cairn_paged.ops import attention_with_lse


class Mlp(nn.Module):
    def __init__(
        self, make: Linears, name: str, widths: tuple[int, int, int], activation: str = "gelu"
    ) -> None:
        """Its two layers have the `name` with a 1 and a 2."""
        super().__init__()
        self._names, self._activation = (f"{name}1", f"{name}2"), ACT2FN[activation].forward
        for number, own in enumerate(self._names):
            self.add_module(own, make.replicated(own, *widths[number : number + 2]))

    def forward(self, x: Tensor) -> Any:
        widen, narrow = map(self.get_submodule, self._names)
        return narrow(self._activation(widen(x)[0]))[0]


class _Block(nn.Module):
    def __init__(self, config: Any, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        width, self._heads, at = (
            config.hidden_size,
            config.num_attention_heads,
            f"{prefix}.self_attn",
        )
        self.layer_norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        self.layer_norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.self_attn: Any = nn.Module()
        self.self_attn.qkv_proj = QKVParallelLinear(
            *(width, width // self._heads, self._heads),
            quant_config=engine.quant_config,
            prefix=f"{at}.qkv_proj",
            disable_tp=True,
        )
        self.self_attn.out_proj = Linears(engine, at, True).replicated("out_proj", width, width)
        widths = width, config.intermediate_size, width
        self.mlp = Mlp(Linears(engine, f"{prefix}.mlp", True), "fc", widths, config.hidden_act)

    def forward(self, x: Tensor, angles: Tensor) -> Any:
        joined = self.self_attn.qkv_proj(self.layer_norm1(x))[0]
        query, key, value = joined.unflatten(1, (3, self._heads, -1)).unbind(1)
        in_order = torch.arange(len(x), device=x.device)
        query, key = (rope(each, in_order, angles, False) for each in (query, key))
        attended, _ = attention_with_lse(query, key, value, query.shape[2] ** -0.5, False)
        x = x + self.self_attn.out_proj(attended.flatten(1))[0]
        return x + self.mlp(self.layer_norm2(x))


class Tower(nn.Module):
    def __init__(self, config: Any, engine: VllmConfig, prefix: str) -> None:
        super().__init__()
        self._config, width = config, config.hidden_size
        patch = config.temporal_patch_size, config.patch_size, config.patch_size
        self.embeddings: Any = nn.Module()
        self.embeddings.patch_embedding = nn.Conv3d(config.num_channels, width, patch, bias=False)
        self.pre_layrnorm = nn.LayerNorm(width, config.layer_norm_eps)  # As it is published.
        self.encoder: Any = nn.Module()
        self.encoder.layers = nn.ModuleList(
            _Block(config, engine, f"{prefix}.encoder.layers.{number}")
            for number in range(config.num_hidden_layers)
        )

    def forward(self, patches: Tensor, frames: int, rows: int, columns: int) -> Tensor:
        """An image or a video. A long video is cut into segments that do not see each other."""
        most = getattr(self._config, "vision_segment_max_frames", None) or frames
        segments = patches.split(most * rows * columns)
        return torch.cat([self._encode(each, rows, columns) for each in segments])

    def _encode(self, patches: Tensor, rows: int, columns: int) -> Any:
        matrix = self.embeddings.patch_embedding.weight.flatten(1)
        x = self.pre_layrnorm(functional.linear(patches.to(matrix.dtype), matrix))
        angles = self._angles(len(x) // (rows * columns), rows, columns).to(x.dtype).to(x.device)
        for block in self.encoder.layers:
            x = block(x, angles)
        return x

    def _angles(self, *grid: int) -> Tensor:
        """A third of the pairs of channels turns with each of frame, row and column."""
        config = self._config
        pairs = config.hidden_size // config.num_attention_heads // 6
        rates = config.rope_parameters["rope_theta"] ** -(torch.arange(pairs) / pairs)
        places = get_vision_position_ids(torch.tensor([grid]), config.spatial_merge_size, True)
        turns = (places[..., None] * rates).flatten(1)
        return torch.cat([turns.cos(), turns.sin()], dim=1)
